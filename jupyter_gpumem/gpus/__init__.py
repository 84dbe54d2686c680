"""The only code that changes anything, and only when the user asks."""
