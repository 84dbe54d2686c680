"""The caches that PyTorch keeps beside its allocator's, and that `empty_cache()` leaves."""

import os

from ..interpreter import frames
from . import allocator, runtime
from .cuda_graphs import captures
from .memory_map import MemoryMap, PoolId
from .pools import Owners


def autocast_is_open() -> bool:
    """Autocast keeps its half-precision copies of weights until its outermost context ends."""
    torch = runtime.started()
    return bool(torch and torch.is_autocast_enabled("cuda") and torch.is_autocast_cache_enabled())


def clear_autocast() -> None:
    runtime.loaded().clear_autocast_cache()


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
    package = os.path.dirname(runtime.loaded().__file__) + os.sep
    for innermost in frames.of_other_threads().values():
        for frame in frames.outwards(innermost):
            if frames.is_users(frame) or frame.f_code.co_filename.startswith(package):
                return True
    return False


def clear_workspaces() -> None:
    """cuBLAS's workspaces and cuFFT's plans. Each is made again at its next use."""
    torch = runtime.loaded()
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
