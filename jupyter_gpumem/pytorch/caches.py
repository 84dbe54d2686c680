"""The caches that PyTorch keeps beside its allocator's, and that `empty_cache()` leaves."""

import os
from types import FrameType

from ..interpreter import frames, libraries
from . import allocator, runtime
from .cuda_graphs import captures
from .memory_map import MemoryMap, PoolId
from .pools import Owners

# The code in these folders of PyTorch moves data and multiplies no matrices.
_HELPERS = (("utils", "data"), ("_inductor", "compile_worker"), ("multiprocessing",))


def autocast_is_open() -> bool:
    """Autocast keeps its half-precision copies of weights until its outermost context ends."""
    torch = runtime.started()
    return bool(torch and torch.is_autocast_enabled("cuda") and torch.is_autocast_cache_enabled())


def why_workspaces_stay(blocks: MemoryMap, owners: dict[PoolId, Owners]) -> str | None:
    """cuBLAS and cuFFT use their memory by its address, so it may go only while nothing does."""
    if not hasattr(runtime.loaded()._C, "_cuda_clearCublasWorkspaces"):
        return "this PyTorch cannot clear them"
    mem_pools = {pool for pool, each in owners.items() if each.kind == "mem_pool"}
    if blocks.pools - mem_pools or captures.blocks_in_use(blocks):
        return "a CUDA graph may use them"
    if another_thread_may_compute():
        return "another thread may be using them"
    return None


def another_thread_may_compute() -> bool:
    return any(map(_may_compute, frames.of_other_threads().values()))


def _may_compute(innermost: FrameType) -> bool:
    """PyTorch's own helper threads wait inside its folder for as long as the process lives."""
    package = os.path.dirname(runtime.loaded().__file__) + os.sep
    stack = list(frames.outwards(innermost))
    if any(map(frames.is_users, stack)):
        return True
    if libraries.is_standard_file(innermost.f_code.co_filename):
        return False  # It waits in a queue, a lock or a pipe.
    helpers = tuple(os.path.join(package, *folder) for folder in _HELPERS)
    files = [frame.f_code.co_filename for frame in stack]
    return any(file.startswith(package) and not file.startswith(helpers) for file in files)


def clear(autocast: bool, workspaces: bool) -> None:
    """The workspaces are cuBLAS's, and cuFFT's plans. Each is made again at its next use."""
    torch = runtime.loaded()
    if autocast:
        torch.clear_autocast_cache()
    if workspaces and not another_thread_may_compute():
        torch._C._cuda_clearCublasWorkspaces()
        for index in allocator.cards_in_use():
            torch.backends.cuda.cufft_plan_cache[index].clear()


def empty_host_cache() -> int:
    """Give back the pinned host memory that no tensor uses, and return how much that was."""
    torch = runtime.loaded()
    empty = getattr(torch._C, "_host_emptyCache", None)
    if empty is None or not allocator.cards_in_use():
        return 0
    before = _pinned_bytes()
    empty()
    return before - _pinned_bytes()


def _pinned_bytes() -> int:
    stats: dict[str, int] = getattr(runtime.loaded().cuda, "host_memory_stats", dict)()
    # Before PyTorch 2.9, "allocated" was what is now "active".
    return int(stats.get("reserved_bytes.current", stats.get("allocated_bytes.current", 0)))
