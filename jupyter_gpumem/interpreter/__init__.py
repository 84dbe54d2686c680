"""CPython's objects, frames and collector, read without disturbing any thread."""
