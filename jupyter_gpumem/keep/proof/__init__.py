"""A second process loads the file as a check, while the kernel that wrote it is still alive."""
