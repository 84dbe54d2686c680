"""Read CPython's objects, frames and garbage collector without disturbing any thread."""
