"""The real GPUs of this process, as the spiller sees them."""

import re
from typing import Any

import torch

from ..pytorch import guards
from ..pytorch.oom import Request
from . import addresses, ram, self_check, threads
from .gpu import Gpu
from .memory import Shortage
from .native_stack import NativeStack

# The driver and these libraries allocate for themselves. Such an error leaves the context alive.
_FAILED_OUTSIDE_PYTORCH = re.compile(
    r"CUDA (driver )?error: out of memory|_ALLOC_FAILED|_ALLOCATION_FAILED|_NOT_INITIALIZED"
)


class Gpus:
    """This is the `Machine` of a real process. It touches only the GPUs that the code uses."""

    def __init__(self, failed_requests: list[Request], fixed_addresses: set[int]) -> None:
        self.opened: dict[int, Gpu] = {}
        self._failed_requests = failed_requests
        self._fixed_addresses = fixed_addresses
        self._cap = ram.Cap()
        self._native_stack = NativeStack()

    def open(self, index: int) -> Gpu:
        if index not in self.opened:
            gpu = Gpu(index, self._cap)
            with gpu.moving():
                self_check.require_working_moves(index)
                gpu.replace_the_net(0)
            self.opened[index] = gpu
        return self.opened[index]

    def close(self) -> None:
        for gpu in self.opened.values():
            gpu.close()

    def memory_of(self, storage: Any) -> Gpu | None:
        device = storage.device
        if device.type != "cuda":
            return None
        try:
            if not ram.address_of(storage):
                return None
        except RuntimeError:
            return None  # It is parked, or it belongs to a wrapper whose data is elsewhere.
        return self.open(device.index)

    def must_stay(self, storage: Any) -> bool:
        if addresses.is_known_to_others(storage) or not guards.owns_its_block(storage):
            return True
        try:
            address = ram.address_of(storage)
        except RuntimeError:
            return True  # It has been parked since the cell began.
        return not address or address in self._fixed_addresses

    def keep_in_place(self, storage: Any) -> None:
        addresses.note(storage)

    def may_move_now(self) -> bool:
        return not self._native_stack.has_a_stranger()

    def require_to_be_alone(self) -> None:
        threads.require_none_on_the_gpu()

    def generators(self) -> list[Any]:
        return [torch.default_generator, *torch.cuda.default_generators]

    def shortage_behind(self, error: RuntimeError) -> Shortage | None:
        if isinstance(error, torch.OutOfMemoryError) and self._failed_requests:
            request = self._failed_requests[-1]
            self._failed_requests.clear()
            return Shortage(self.open(request.device), request.size)
        if self.opened and _FAILED_OUTSIDE_PYTORCH.search(str(error)):
            fullest = min(self.opened, key=lambda index: torch.cuda.mem_get_info(index)[0])
            return Shortage(self.opened[fullest], None)
        return None
