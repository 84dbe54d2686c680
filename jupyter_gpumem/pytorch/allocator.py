"""Read the counters of PyTorch's caching allocator, and list the GPUs that it serves."""

import functools
import os
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..errors import GpumemError, first_line
from . import cuda_driver, private_api, runtime, spilled
from .patches import original

Stats = dict[str, Any]

_ATTEMPTS = 3

capturing: weakref.WeakSet[Any] = weakref.WeakSet()  # These CUDA graphs are being captured now.


class Counters(NamedTuple):
    """One GPU's counters, or their sum over all GPUs."""

    allocated: int = 0
    reserved: int = 0
    peak: int = 0  # This is the allocator's own peak, since it was last reset.
    allocations: int = 0  # This many blocks have ever been allocated.
    frees: int = 0  # This many blocks have ever been freed.
    turnover: int = 0  # This many bytes have ever been allocated.
    reserved_peak: int = 0
    spilled: int = 0  # These bytes are in CPU RAM, and are no part of the other figures.

    def without_peaks(self) -> "Counters":
        return self._replace(peak=0, reserved_peak=0)


class Device(NamedTuple):
    """A GPU, as CUDA describes it."""

    uuid: str | None
    name: str
    total: int


def devices() -> tuple[Device, ...]:
    """Return the GPUs that this process sees, in CUDA's order. There are none until CUDA starts."""
    torch = runtime.started()
    if not torch:
        return ()
    return _devices(torch)


@functools.cache
def _devices(torch: Any) -> tuple[Device, ...]:
    # In older PyTorch the public calls follow a mask that was set too late to take effect.
    gpus = []
    for index in range(torch._C._cuda_getDeviceCount()):
        properties = torch.cuda._get_device_properties(index)
        uuid = cuda_driver.uuid_of(index) or properties.uuid  # ROCm has no CUDA driver to ask.
        gpus.append(Device(f"GPU-{uuid}", properties.name, properties.total_memory))
    return tuple(gpus)


def raw_stats(index: int) -> Stats:
    """Return one GPU's statistics, without the earlier peaks that `peaks` adds for the user."""
    stats: Stats = original(runtime.loaded()._C._cuda_memoryStats)(index)
    return stats


def counters_in(stats: Stats) -> Counters:
    allocated = stats["allocated_bytes"]["all"]
    reserved = stats["reserved_bytes"]["all"]
    blocks = stats["allocation"]["all"]
    return Counters(
        allocated=allocated["current"],
        reserved=reserved["current"],
        peak=allocated["peak"],
        allocations=blocks["allocated"],
        frees=blocks["freed"],
        turnover=allocated["allocated"],
        reserved_peak=reserved["peak"],
    )


def counters() -> list[Counters]:
    """Return the counters of each of `devices()`, or an empty list if they cannot be read."""
    levels = counters_with_spilled()
    if not spilled.pools:
        return levels
    for _ in range(_ATTEMPTS):
        on_the_gpus = without_spilled(levels)
        # Another thread may have moved a tensor between the two readings.
        earlier = levels
        levels = counters_with_spilled()
        if levels == earlier:
            break
    return on_the_gpus


def without_spilled(levels: list[Counters]) -> list[Counters]:
    if not spilled.pools:
        return levels
    return [_without(level, spilled.usage(index)) for index, level in enumerate(levels)]


def _without(level: Counters, in_ram: spilled.Usage) -> Counters:
    return level._replace(
        allocated=max(0, level.allocated - in_ram.allocated),
        reserved=max(0, level.reserved - in_ram.reserved),
        peak=max(0, level.peak - in_ram.allocated),
        reserved_peak=max(0, level.reserved_peak - in_ram.reserved),
        spilled=in_ram.allocated,
    )


def counters_with_spilled() -> list[Counters]:
    """Return the counters as PyTorch has them, which takes spilled tensors for GPU memory."""
    torch = runtime.started()
    if not torch or _why_no_counters(torch) or must_not_read():
        return []
    return [counters_in(raw_stats(index)) for index in range(len(_devices(torch)))]


def total(levels: Iterable[Counters]) -> Counters:
    return Counters(*map(sum, zip(*levels, strict=True)))


def backend() -> str:
    name: str = runtime.loaded().cuda.get_allocator_backend()
    return name


def can_sample() -> bool:
    """Whether the counters may be read at any time. Under cudaMallocAsync that breaks a capture."""
    return bool(runtime.started()) and backend() == "native"


def must_not_read() -> bool:
    """Whether reading the counters now would break the capture of a CUDA graph."""
    return len(capturing) > 0 and not can_sample()


def refuse_during_a_capture() -> None:
    if capturing:
        raise GpumemError("A CUDA graph is being captured. Try again when the capture has ended.")


def caching_is_off() -> bool:
    return os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") not in ("", "0")


def why_no_counters() -> str | None:
    """Return a clause that says why PyTorch's memory cannot be counted, or None if it can."""
    torch = runtime.started()
    if not torch:
        return None
    return _why_no_counters(torch)


@functools.cache
def _why_no_counters(torch: Any) -> str | None:
    if not private_api.has_counters():
        return private_api.problem()
    if caching_is_off():
        return "PYTORCH_NO_CUDA_MEMORY_CACHING turns PyTorch's memory counters off"
    if backend() not in ("native", "cudaMallocAsync"):
        return f"PyTorch's {backend()} allocator does not count its memory"
    return None


def has_context(index: int) -> bool:
    return bool(runtime.loaded()._C._cuda_hasPrimaryContext(index))


def cards_in_use() -> list[int]:
    """Return the indices of the GPUs on which this process has a CUDA context."""
    return list(filter(has_context, range(len(devices()))))


def sticky_error(wait: bool = False) -> str | None:
    """Return the error that has ended the CUDA context. With `wait`, queued work runs first."""
    torch = runtime.loaded()
    try:
        for index in cards_in_use():
            if wait:
                torch.cuda.synchronize(index)
            else:
                torch.cuda.mem_get_info(index)
    except RuntimeError as error:
        return first_line(error)
    return None


def capacity(index: int) -> int:
    """Return the most that PyTorch could reserve on a GPU that it already uses."""
    cuda = runtime.loaded().cuda
    free, size = cuda.mem_get_info(index)
    with cuda.device(index):  # In PyTorch 2.7, this question changes the current device.
        fraction = cuda.get_per_process_memory_fraction(index)
    reserved = cuda.memory_reserved(index) - spilled.usage(index).reserved
    return int(min(free + reserved, size * fraction))


def empty_cache() -> None:
    in_use = [index for index, level in enumerate(counters()) if level.reserved or level.spilled]
    if not in_use:
        return
    # Older PyTorch opens a context on the current GPU, so switch to a GPU that already has one.
    cuda = runtime.loaded().cuda
    index = cuda.current_device()
    if index not in in_use:
        index = in_use[0]
    with cuda.device(index):
        cuda.empty_cache()
