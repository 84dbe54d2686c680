"""Read the user's code, to learn which variables it uses and how it can safely be changed."""
