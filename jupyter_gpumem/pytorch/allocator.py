"""The counters of PyTorch's caching allocator, and the cards that it serves."""

import functools
import os
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..errors import GpumemError, first_line
from . import cuda_driver, runtime
from .patches import original

Stats = dict[str, Any]

capturing: weakref.WeakSet[Any] = weakref.WeakSet()  # the CUDA graphs being captured now


class Counters(NamedTuple):
    """One card's counters, or their sum over the cards."""

    allocated: int = 0
    reserved: int = 0
    peak: int = 0  # the allocator's own, since it was last reset
    allocations: int = 0  # blocks ever handed out
    frees: int = 0  # blocks ever taken back
    turnover: int = 0  # bytes ever handed out
    reserved_peak: int = 0

    def without_peaks(self) -> "Counters":
        return self._replace(peak=0, reserved_peak=0)


class Device(NamedTuple):
    """A card, as CUDA describes it."""

    uuid: str | None
    name: str
    total: int


def devices() -> tuple[Device, ...]:
    """The cards that this process sees, in CUDA's order. Empty until CUDA has started."""
    torch = runtime.started()
    return _devices(torch) if torch else ()


@functools.cache
def _devices(torch: Any) -> tuple[Device, ...]:
    # In older PyTorch the public calls follow a mask that was set too late to take effect.
    count = getattr(torch._C, "_cuda_getDeviceCount", torch.cuda.device_count)
    describe = getattr(torch.cuda, "_get_device_properties", torch.cuda.get_device_properties)
    found = []
    for index in range(count()):
        card = describe(index)
        uuid = cuda_driver.uuid_of(index) or getattr(card, "uuid", None)  # ROCm has only the second
        found.append(Device(uuid and f"GPU-{uuid}", card.name, card.total_memory))
    return tuple(found)


def raw_stats(index: int) -> Stats:
    """One card's statistics, without the peaks that `peaks` folds in for the user."""
    torch = runtime.loaded()
    fast = getattr(torch._C, "_cuda_memoryStats", None)
    stats: Stats = (original(fast) or torch.cuda.memory_stats_as_nested_dict)(index)
    return stats


def counters_in(stats: Stats) -> Counters:
    allocated, blocks = stats["allocated_bytes"]["all"], stats["allocation"]["all"]
    return Counters(
        allocated=allocated["current"],
        reserved=stats["reserved_bytes"]["all"]["current"],
        peak=allocated["peak"],
        allocations=blocks["allocated"],
        frees=blocks["freed"],
        turnover=allocated["allocated"],
        reserved_peak=stats["reserved_bytes"]["all"]["peak"],
    )


def counters() -> list[Counters]:
    """One entry for each of `devices()`; none where there are no counts, or none can be read."""
    torch = runtime.started()
    if not torch or _why_no_counters(torch) or must_not_read():
        return []
    return [counters_in(raw_stats(index)) for index in range(len(_devices(torch)))]


def total(levels: Iterable[Counters]) -> Counters:
    return Counters(*(sum(column) for column in zip(*levels, strict=True)))


def backend() -> str:
    name: str = runtime.loaded().cuda.get_allocator_backend()
    return name


def can_sample() -> bool:
    """Whether counters may be read at any time: under cudaMallocAsync that breaks a capture."""
    return bool(runtime.started()) and backend() == "native"


def must_not_read() -> bool:
    return len(capturing) > 0 and not can_sample()


def refuse_during_a_capture() -> None:
    if capturing:
        raise GpumemError("A CUDA graph is being captured. Try again when that has ended.")


def caching_is_off() -> bool:
    return os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0")


def why_no_counters() -> str | None:
    torch = runtime.started()
    return _why_no_counters(torch) if torch else None


@functools.cache
def _why_no_counters(torch: Any) -> str | None:
    if caching_is_off():
        return "PYTORCH_NO_CUDA_MEMORY_CACHING turns PyTorch's memory counters off"
    if backend() in ("native", "cudaMallocAsync"):
        return None
    return f"PyTorch's {backend()} allocator keeps no counters that can be read"


def has_context(index: int) -> bool | None:
    check = getattr(runtime.started()._C, "_cuda_hasPrimaryContext", None)
    return bool(check(index)) if check else None


def cards_in_use() -> list[int]:
    """Those on which this process has a context."""
    return [index for index in range(len(devices())) if has_context(index)]


def sticky_error(wait: bool = False) -> str | None:
    """The error that has ended the context, if one has. With `wait`, queued work runs first."""
    cuda = runtime.loaded() and runtime.loaded().cuda
    try:
        for index in cards_in_use():
            if wait:
                cuda.synchronize(index)
            else:
                cuda.mem_get_info(index)
    except RuntimeError as error:
        return first_line(error)
    return None


def capacity(index: int) -> int:
    """All that PyTorch could reserve on a card that it already uses."""
    cuda = runtime.loaded().cuda
    free, size = cuda.mem_get_info(index)
    with cuda.device(index):  # In PyTorch 2.7, this question changes the current device.
        fraction = cuda.get_per_process_memory_fraction(index)
    return int(min(free + cuda.memory_reserved(index), size * fraction))


def empty_cache() -> None:
    torch = runtime.started()
    in_use = [index for index, level in enumerate(counters()) if level.reserved]
    if in_use:
        # Older PyTorch opens a context on the current card, so make that one already in use.
        current = torch.cuda.current_device()
        with torch.cuda.device(current if current in in_use else in_use[0]):
            torch.cuda.empty_cache()
