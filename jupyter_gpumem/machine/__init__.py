"""Read the machine: its GPUs, its processes, its CPU RAM and the installed PyTorch."""
