"""Helpers for the tests of `park`."""

# The package reads the limit for itself. This stands in for a cgroup, which a test cannot make.
LITTLE_RAM = """
from jupyter_gpumem.machine import host_memory
real_room = host_memory.available
host_memory.available = lambda: host_memory.Room({} * 2**20, "under a limit")
"""
NO_ROOM = "torch.cuda.empty_cache(); torch.cuda.set_per_process_memory_fraction(0.0001)"
ROOM = "torch.cuda.set_per_process_memory_fraction(1.0)"


def parked(kernel):
    return kernel.value("__import__('jupyter_gpumem').account().devices[0].parked")
