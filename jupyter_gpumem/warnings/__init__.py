"""Warn of an `empty_cache()` that did not help, of growth, and of an uneven DataParallel."""
