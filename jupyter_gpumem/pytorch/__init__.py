"""All that knows PyTorch's insides. It hands out typed records, and never imports PyTorch."""
