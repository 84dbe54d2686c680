"""Variables in a file: what `release --keep` writes and `restore` reads."""
