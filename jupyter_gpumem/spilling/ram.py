"""Pinned CPU RAM that the GPUs can address, and the cap on how much of it we take."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import GpumemError
from ..interpreter import collector
from ..machine import host_memory
from ..pytorch import spilled
from ..units import MIB, size
from . import support

# These are constants of the CUDA driver.
_PORTABLE_AND_MAPPED = 3
_MEMORY_TYPE = 2
_DEVICE_POINTER = 3
_HOST = 1

_STORAGE: Any = torch._C.StorageBase

# Free RAM is measured again after this much has been asked for, since other code takes RAM too.
_BETWEEN_MEASUREMENTS = 256 * MIB


@functools.cache
def _driver() -> ctypes.PyDLL:
    return ctypes.PyDLL("libcuda.so.1")


@functools.cache
def _allocator() -> tuple[Any, object]:
    """Return `cuMemHostAlloc` as the allocator of a pool, with the callback that it needs alive.

    PyTorch calls it under the allocator's lock. A Python function there would deadlock with a
    thread that has the GIL and wants that lock. This callback runs no bytecode and keeps the GIL.
    """
    address, amount = ctypes.c_void_p, ctypes.c_size_t
    signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.POINTER(address), amount, ctypes.c_uint)
    parameters: Any = ((2, "out"), (1, "size"), (1, "flags", _PORTABLE_AND_MAPPED))
    returns_the_address = signature(("cuMemHostAlloc", _driver()), parameters)
    allocate = ctypes.CFUNCTYPE(address, amount)(returns_the_address)
    functions = [ctypes.cast(allocate, address), ctypes.cast(_driver().cuMemFreeHost, address)]
    native: Any = torch._C
    return native._cuda_customAllocator(*(function.value for function in functions)), allocate


def address_of(storage: Any) -> int:
    """Unlike `storage.data_ptr()`, this does not make the storage stay where it is."""
    return int(_STORAGE.data_ptr(storage))


def _attribute(address: int, which: int) -> int:
    value = ctypes.c_uint64()
    _driver().cuPointerGetAttribute(ctypes.byref(value), which, ctypes.c_void_p(address))
    return value.value


def holds(storage: Any) -> bool:
    """Tell whether a CUDA storage has its data in CPU RAM."""
    return _attribute(address_of(storage), _MEMORY_TYPE) == _HOST


def has_one_address(storage: Any) -> bool:
    """Tell whether the GPU sees this RAM at the address that the CPU does."""
    return _attribute(address_of(storage), _DEVICE_POINTER) == address_of(storage)


def new_pool(catches_failures: bool = False) -> Any:
    pool = torch.cuda.MemPool(_allocator()[0], use_on_oom=catches_failures)
    spilled.pools.add(pool.id)
    return pool


@contextlib.contextmanager
def allocating_from(pool: Any) -> Iterator[None]:
    """Only `UntypedStorage` and its `resize_` may allocate here, since they keep the GIL."""
    # A finalizer would be bytecode inside the callback.
    with collector.paused(), torch.cuda.use_mem_pool(pool):
        try:
            yield
        except torch.OutOfMemoryError:
            raise OutOfRamError("The CUDA driver would not pin any more CPU RAM.") from None


class OutOfRamError(GpumemError, MemoryError):
    """There is no more CPU RAM to spill into."""


class Cap:
    """The limit on the pinned RAM of one spill."""

    def __init__(self) -> None:
        free = host_memory.available().bytes
        self._left_free = support.ram_to_leave_free(free)
        self._most = spilled.pinned_bytes() + free - self._left_free
        self._allowance = 0

    def allows(self, wanted: int) -> bool:
        if wanted > self._allowance:
            self._allowance = min(self.remaining(), wanted + _BETWEEN_MEASUREMENTS)
        if wanted > self._allowance:
            return False
        self._allowance -= wanted
        return True

    def remaining(self) -> int:
        free_now = host_memory.available().bytes - self._left_free
        return max(0, min(free_now, self._most - spilled.pinned_bytes()))

    def error(self, wanted: int) -> OutOfRamError:
        return OutOfRamError(
            f"Out of CPU RAM: spilling has taken {size(spilled.pinned_bytes())} and needs "
            f"{size(wanted)} more, but only {size(self.remaining())} is safely free "
            f"{host_memory.available().limit}."
        )
