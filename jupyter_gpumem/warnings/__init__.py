"""What is worth saying unasked: a futile `empty_cache()`, growth, and an uneven DataParallel."""
