"""What the spiller needs from a GPU. The tests give it CPU memory with a budget instead."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol


class Memory(Protocol):
    """One GPU's memory, with the CPU RAM that it spills into.

    A part of that RAM is the net. It is set aside in advance, and the allocator itself hands it out
    when the GPU is full, so that an operation seldom fails.
    """

    @property
    def room(self) -> int:
        """All that tensors could take on the GPU."""

    @property
    def net_size(self) -> int: ...

    def in_use(self) -> int:
        """Return the bytes in tensors, on the GPU and in CPU RAM together."""

    def is_out(self, storage: Any) -> bool:
        """Tell whether the storage's data is in CPU RAM."""

    def is_on_a_side_stream(self) -> bool: ...

    def has_room(self, size: int) -> bool:
        """Tell whether a block of this size would be placed on the GPU now."""

    def driver_is_short(self) -> bool:
        """Tell whether too little is free outside PyTorch to load a kernel or start cuBLAS."""

    def empty_cache(self) -> None: ...

    def measuring_nothing(self) -> AbstractContextManager[None]:
        """Wrap a call of `has_room`, so that its trial does not count as the cell's own memory."""

    def moving(self) -> AbstractContextManager[None]:
        """Wrap the moves, so that they are safe and do not count as the cell's own memory."""

    def move_out(self, storage: Any) -> None: ...

    def move_in(self, storage: Any) -> None:
        """Call this only after `has_room`."""

    def replace_the_net(self, size: int) -> None:
        """Set aside an empty net of this size, or of the usual size if that is larger."""


class Shortage(NamedTuple):
    """An allocation that has failed."""

    memory: Memory
    size: int | None  # This is None if the driver or a library asked, outside PyTorch's allocator.


class Machine(Protocol):
    """All the GPUs of the process."""

    def memory_of(self, storage: Any) -> Memory | None:
        """Return None for a storage that is not on a GPU."""

    def must_stay(self, storage: Any) -> bool:
        """Tell whether other code may have this storage's address."""

    def keep_in_place(self, storage: Any) -> None: ...

    def may_move_now(self) -> bool:
        """Tell whether the code that has called this operation could stand a move."""

    def require_to_be_alone(self) -> None:
        """Raise an error if another thread may be using the GPU."""

    def generators(self) -> list[Any]:
        """Return the default generators of random numbers."""

    def shortage_behind(self, error: RuntimeError) -> Shortage | None:
        """Return None unless the error means that memory ran out."""
