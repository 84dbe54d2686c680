"""Show whole GPUs and their processes, choose among the GPUs, and end a process."""
