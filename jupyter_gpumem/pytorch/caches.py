"""Clear the caches that PyTorch keeps beside its allocator's, which `empty_cache()` leaves."""

import os
from types import FrameType

from ..interpreter import frames, libraries
from . import allocator, private_api, runtime
from .cuda_graphs import captures
from .memory_map import MemoryMap, PoolId
from .pools import Owners

# PyTorch's own background threads wait in these folders, whose code multiplies no matrices.
_MOVES_DATA_ONLY = (
    os.path.join("utils", "data"),
    os.path.join("_inductor", "compile_worker"),
    "multiprocessing",
)


def autocast_is_open() -> bool:
    """Whether autocast has copies of weights. It keeps them until its outermost context ends."""
    torch = runtime.started()
    return bool(torch and torch.is_autocast_enabled("cuda") and torch.is_autocast_cache_enabled())


def why_workspaces_stay(blocks: MemoryMap, owners: dict[PoolId, Owners]) -> str | None:
    """Return why the workspaces of cuBLAS and cuFFT must not be cleared now, or None if they may.

    Those libraries use a workspace by its raw address, so it may go only while nothing uses it.
    """
    mem_pools = {pool for pool, owner in owners.items() if owner.kind == "mem_pool"}
    pools_of_graphs = blocks.pools - mem_pools
    if pools_of_graphs or captures.blocks_in_use(blocks):
        return "a CUDA graph may use them"
    if another_thread_may_compute():
        return "another thread may be using them"
    return None


def another_thread_may_compute() -> bool:
    return any(map(_may_compute, frames.of_other_threads().values()))


def _may_compute(innermost: FrameType) -> bool:
    """Whether a thread runs the user's code, or a part of PyTorch that may multiply matrices."""
    stack = list(frames.outwards(innermost))
    if any(map(frames.is_users, stack)):
        return True
    if libraries.is_standard_file(innermost.f_code.co_filename):
        return False  # It waits in a queue, a lock or a pipe.
    package = os.path.dirname(runtime.loaded().__file__) + os.sep
    for frame in stack:
        file = frame.f_code.co_filename
        if file.startswith(package) and not file.startswith(_MOVES_DATA_ONLY, len(package)):
            return True
    return False


def clear(autocast: bool, workspaces: bool) -> None:
    """Clear autocast's copies, or cuBLAS's workspaces and cuFFT's plans. All are remade on use."""
    torch = runtime.loaded()
    if autocast:
        torch.clear_autocast_cache()
    if workspaces and not another_thread_may_compute():
        torch._C._cuda_clearCublasWorkspaces()
        for index in allocator.cards_in_use():
            torch.backends.cuda.cufft_plan_cache[index].clear()


def empty_host_cache() -> int:
    """Give back the pinned CPU RAM that no tensor uses, and return how much that was."""
    if private_api.missing() or not allocator.cards_in_use():
        return 0
    before = _pinned_bytes()
    runtime.loaded()._C._host_emptyCache()
    return before - _pinned_bytes()


def _pinned_bytes() -> int:
    stats: dict[str, int] = runtime.loaded().cuda.host_memory_stats()
    # PyTorch 2.9 renamed "reserved" to "allocated", and "allocated" to "active".
    return int(stats.get("reserved_bytes.current", stats.get("allocated_bytes.current", 0)))
