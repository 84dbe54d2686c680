"""Say why this process cannot spill, without starting CUDA."""

import importlib
import sys

from ..errors import GpumemError
from ..machine import host_memory
from ..machine.torch_build import installed_build
from ..pytorch import allocator, cuda_graphs, runtime
from ..units import MIB
from . import threads

# From this version on, a pool can catch failures and can stand beside expandable segments.
_OLDEST_PYTORCH = (2, 10)


def ram_to_leave_free(free: int) -> int:
    """The system cannot page pinned RAM out, so a spill must leave it some."""
    return max(free // 5, 512 * MIB)


def ram_to_spill_into() -> int:
    free = host_memory.available().bytes
    return max(0, free - ram_to_leave_free(free))


def require() -> None:
    """Import PyTorch, and raise an error unless it can spill."""
    problem = why_not()
    if problem is None and not runtime.loaded():
        importlib.import_module("torch")
        problem = why_not()
    if problem:
        raise GpumemError(f"Cannot spill: {problem}.")


def why_not() -> str | None:
    build = installed_build()
    if build is None or not (build.cuda or build.hip):
        return runtime.missing()
    if build.hip or sys.platform != "linux":
        return "that needs an NVIDIA GPU and Linux"
    if build.is_before(_OLDEST_PYTORCH):
        return f"that needs PyTorch 2.10 or later, and this is {build.version}"
    if allocator.caching_is_off():
        return "that needs PyTorch's cache, which PYTORCH_NO_CUDA_MEMORY_CACHING turns off"
    if runtime.loaded():
        return _why_not_with_pytorch()
    return None


def _why_not_with_pytorch() -> str | None:
    if allocator.backend() != "native":
        return f"that needs PyTorch's native allocator, and this process has {allocator.backend()}"
    if not runtime.started():
        return None
    error = allocator.sticky_error()
    if error:
        return f"this process can no longer use the GPU ({error})"
    thread = threads.one_that_may_use_the_gpu()
    if thread:
        return f"{thread} may be using the GPU. Stop it first"
    if cuda_graphs.captures.any_may_replay():
        return "a CUDA graph is alive, and would go on using the tensors' old addresses"
    for index in allocator.cards_in_use():
        if runtime.loaded().cuda.get_per_process_memory_fraction(index) < 1:
            return "PyTorch would count spilled tensors against set_per_process_memory_fraction"
    return None
