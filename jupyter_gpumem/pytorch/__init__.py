"""Everything that knows PyTorch's internals. It returns typed records, and never imports torch."""
