"""What was on a card at its peak: by the user's line, by role and by layer."""
