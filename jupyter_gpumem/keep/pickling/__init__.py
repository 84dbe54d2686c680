"""The file of kept variables: its format, and how values are written, read and compared."""
