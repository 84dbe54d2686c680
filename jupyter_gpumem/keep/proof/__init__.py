"""The second process, which loads a kept file while the kernel that wrote it is still alive."""
