"""PyTorch's caching allocator: its counters and its map of blocks."""

import contextlib
import ctypes
import functools
import gc
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from . import pytorch
from .patches import original

Segment = dict[str, Any]


class Counters(NamedTuple):
    allocated: int = 0
    reserved: int = 0
    peak: int = 0  # the allocator's own, since it was last reset
    allocations: int = 0  # blocks ever handed out
    frees: int = 0  # blocks ever taken back
    turnover: int = 0  # bytes ever handed out
    small_turnover: int = 0  # the part of that in blocks of up to 1 MiB
    blocks: int = 0
    requested: int = 0  # `allocated`, before rounding


class Device(NamedTuple):
    uuid: str | None
    name: str
    total: int


@functools.cache
def _devices(torch: Any) -> tuple[Device, ...]:
    # In older PyTorch the public calls follow a mask that was set too late to take effect.
    count = getattr(torch._C, "_cuda_getDeviceCount", torch.cuda.device_count)
    properties = getattr(torch.cuda, "_get_device_properties", torch.cuda.get_device_properties)
    found = map(properties, range(count()))
    return tuple(
        Device(f"GPU-{p.uuid}" if hasattr(p, "uuid") else None, p.name, p.total_memory)
        for p in found
    )


def devices() -> tuple[Device, ...]:
    """The cards that this process sees, in CUDA's order. Empty until CUDA has started."""
    torch = pytorch.started()
    return _devices(torch) if torch else ()


def raw_stats(index: int) -> dict[str, Any]:
    """The allocator's statistics, without the peaks that `peaks` folds in for the user."""
    torch = pytorch.loaded()
    fast = getattr(torch._C, "_cuda_memoryStats", None)
    stats: dict[str, Any] = (original(fast) or torch.cuda.memory_stats_as_nested_dict)(index)
    return stats


def counters_in(stats: dict[str, Any]) -> Counters:
    allocated, blocks = stats["allocated_bytes"]["all"], stats["allocation"]["all"]
    return Counters(
        allocated["current"],
        stats["reserved_bytes"]["all"]["current"],
        allocated["peak"],
        blocks["allocated"],
        blocks["freed"],
        allocated["allocated"],
        stats["allocated_bytes"]["small_pool"]["allocated"],
        blocks["current"],
        stats["requested_bytes"]["all"]["current"],
    )


def total(levels: Iterable[Counters]) -> Counters:
    return Counters(*map(sum, zip(*levels, strict=True)))


def all_stats() -> list[dict[str, Any]]:
    """One entry for each of `devices()`; none where the allocator keeps no counts."""
    torch = pytorch.started()
    if not torch or _blind_spot(torch):
        return []
    return list(map(raw_stats, range(len(_devices(torch)))))


def counters() -> list[Counters]:
    return list(map(counters_in, all_stats()))


def backend() -> str:
    name: str = pytorch.loaded().cuda.get_allocator_backend()
    return name


def caching_is_off() -> bool:
    return os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0")


@functools.cache
def _blind_spot(torch: Any) -> str | None:
    if caching_is_off():
        return "PYTORCH_NO_CUDA_MEMORY_CACHING turns PyTorch's memory counters off"
    try:
        counters_in(raw_stats(0))
    except (RuntimeError, KeyError, AttributeError):
        return f"PyTorch's {backend()} allocator keeps no counters that can be read"
    return None


def blind_spot() -> str | None:
    """Why the counters cannot be trusted, if they cannot."""
    torch = pytorch.started()
    return _blind_spot(torch) if torch else None


def can_sample() -> bool:
    """Whether counters may be read mid-cell: under cudaMallocAsync that breaks a graph capture."""
    return bool(pytorch.started()) and backend() == "native"


def has_context(index: int) -> bool | None:
    check = getattr(pytorch.started()._C, "_cuda_hasPrimaryContext", None)
    return bool(check(index)) if check else None


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Many short-lived objects would otherwise set off a full collection of the user's heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def segments() -> list[Segment] | None:
    """Every segment with its blocks, or None under an allocator that has no such map.

    Call it, and drop the answer, with the collector paused.
    """
    torch = pytorch.started()
    if not torch:
        return []
    if blind_spot():
        return None
    snapshot = torch.cuda.memory_snapshot
    # PyTorch 2.14 releases a reference to its `include_traces` argument that it never took. Before
    # Python 3.12 made False immortal, some 18,000 snapshots would abort the interpreter.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(False))
    try:
        try:
            found: list[Segment] = snapshot(include_traces=False)
        except TypeError:  # older PyTorch always adds the user's recorded history
            found = snapshot()
    except RuntimeError:
        return None
    return found


def block_sizes(found: Iterable[Segment], device: int | None = None) -> dict[int, int]:
    """The size of every allocated block by its address, on one card or on all."""
    return {
        block["address"]: block["size"]
        for segment in found
        if segment["allocated_size"] and device in (None, segment["device"])
        for block in segment["blocks"]
        if block["state"] == "active_allocated"
    }


def workspace_sizes() -> set[int]:
    """The sizes of the blocks that cuBLAS and cuBLASLt keep for each thread and stream."""
    native = pytorch.loaded()._C
    getters = ("_cuda_getCublasWorkspaceSize", "_cuda_getCublasLtWorkspaceSize")
    if all(hasattr(native, name) for name in getters):
        return {getattr(native, name)() for name in getters}
    return {8_519_680, 32 * 2**20}  # the defaults before and since Hopper


def empty_cache() -> None:
    torch = pytorch.started()
    in_use = [index for index, level in enumerate(counters()) if level.reserved]
    if in_use:
        # Older PyTorch opens a context on the current card, so make that one already in use.
        current = torch.cuda.current_device()
        with torch.cuda.device(current if current in in_use else in_use[0]):
            torch.cuda.empty_cache()
