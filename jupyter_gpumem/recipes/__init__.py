"""Helpers that apply the usual remedies. Importing one imports PyTorch."""
