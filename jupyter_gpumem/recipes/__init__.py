"""Functions and classes that apply the usual remedies. Importing one of them imports PyTorch."""
