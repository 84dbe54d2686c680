"""Documents, and how they become text or HTML."""
