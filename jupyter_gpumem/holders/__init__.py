"""Find what keeps each block of GPU memory alive, and what would free it."""
