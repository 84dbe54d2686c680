"""One real GPU, with the CPU RAM that it spills into."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..interpreter import interrupts
from ..pytorch import allocator, memory_map, peaks
from ..units import MIB
from . import ram

_USUAL_NET = 512 * MIB
_SMALL_BLOCKS_IN_THE_NET = 16
# The driver needs this much outside PyTorch, to load a kernel or to start cuBLAS or cuDNN.
_FOR_THE_DRIVER = 128 * MIB

_on_a_dead_context: list[object] = []


@contextlib.contextmanager
def moving_on(index: int) -> Iterator[None]:
    """Order the moves after all earlier work and before all later work, on every stream."""
    default_stream = torch.cuda.default_stream(index)
    with (
        interrupts.deferred() as interrupted,
        torch.cuda.device(index),
        torch.cuda.stream(default_stream),
        peaks.keeper.uncounted(index),
    ):
        torch.cuda.synchronize()
        yield
        default_stream.synchronize()
    if interrupted.is_set():
        raise KeyboardInterrupt


def move(storage: Any) -> None:
    """A resize allocates a block from the pool that is in use, copies, and frees the old block."""
    storage.resize_(storage.nbytes())


class Gpu:
    """This is the `Memory` of a real machine."""

    def __init__(self, index: int, cap: ram.Cap) -> None:
        self.index = index
        self.room = allocator.capacity(index)
        self.net_size = 0
        self._cap = cap
        self._pool: Any = None
        self._net: Any = None
        self._usual_net = min(_USUAL_NET, cap.remaining() // 4)

    def close(self) -> None:
        """A pool without an owner gives its free RAM back at each `empty_cache()`."""
        if allocator.sticky_error():
            # A pool's destructor calls CUDA, and an error there would abort the process.
            _on_a_dead_context.extend((self._pool, self._net))
        self._pool = None
        self._net = None

    def measure_room(self) -> int:
        """The room shrinks as the driver loads kernels, and as other processes take memory."""
        if not allocator.sticky_error():
            self.room = allocator.capacity(self.index)
        return self.room

    def in_use(self) -> int:
        return allocator.counters_in(allocator.raw_stats(self.index)).allocated

    def is_out(self, storage: Any) -> bool:
        return ram.holds(storage)

    def is_on_a_side_stream(self) -> bool:
        return bool(torch._C._cuda_getCurrentRawStream(self.index))

    def measuring_nothing(self) -> contextlib.AbstractContextManager[None]:
        return peaks.keeper.uncounted(self.index)

    def moving(self) -> contextlib.AbstractContextManager[None]:
        return moving_on(self.index)

    def has_room(self, size: int) -> bool:
        if self._lands_on_the_gpu(size):
            return True
        # The allocator turns to the net before it gives up its own cache.
        self.empty_cache()
        return self._lands_on_the_gpu(size)

    def _lands_on_the_gpu(self, size: int) -> bool:
        try:
            return not ram.holds(self._new_storage(size))
        except torch.OutOfMemoryError:
            return False

    def empty_cache(self) -> None:
        with torch.cuda.device(self.index):
            torch._C._cuda_emptyCache()

    def driver_is_short(self) -> bool:
        wanted = min(_FOR_THE_DRIVER, self.room // 4)
        if torch.cuda.mem_get_info(self.index)[0] >= wanted:
            return False
        self.empty_cache()
        return torch.cuda.mem_get_info(self.index)[0] < wanted

    def move_out(self, storage: Any) -> None:
        with self._in_ram(storage.nbytes()):
            move(storage)

    def new_storage_anywhere(self, size: int) -> Any:
        if not size or self.has_room(size):
            return self._new_storage(size)
        with self._in_ram(size):
            return self._new_storage(size)

    def _in_ram(self, size: int) -> contextlib.AbstractContextManager[None]:
        self._ask_for_ram(memory_map.reserved_for([size]))
        if self._pool is None:
            self._pool = ram.new_pool()
        return ram.allocating_from(self._pool)

    def move_in(self, storage: Any) -> None:
        move(storage)

    def replace_the_net(self, size: int) -> None:
        """The new net is one free block, so it serves any requests that add up to its size."""
        self._net = None
        self.net_size = 0
        self.empty_cache()
        size = max(size, self._usual_net)
        self._ask_for_ram(size + _SMALL_BLOCKS_IN_THE_NET * memory_map.SMALL_BLOCK)
        net = ram.new_pool(catches_failures=True)
        with ram.allocating_from(net):
            # Small requests are served only from segments of their own kind.
            blocks = [self._new_storage(size)]
            for _ in range(_SMALL_BLOCKS_IN_THE_NET):
                blocks.append(self._new_storage(memory_map.SMALL_BLOCK))
        self._net = net
        self.net_size = size

    def _ask_for_ram(self, size: int) -> None:
        if self._cap.allows(size):
            return
        # The pool may have free segments, which count against the cap.
        self._pool = None
        self.empty_cache()
        if not self._cap.allows(size):
            raise self._cap.error(size)

    def _new_storage(self, size: int) -> Any:
        return torch.UntypedStorage(size, device=torch.device("cuda", self.index))
