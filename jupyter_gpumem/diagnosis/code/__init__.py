"""Read the user's own code: its lines, what it uses, what it piles up, and how to change it."""
