"""Explain an error from its text alone. This needs no GPU and no PyTorch."""
