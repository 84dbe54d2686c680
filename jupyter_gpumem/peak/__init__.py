"""What was on a GPU at its peak, by the user's line, by role and by layer."""
