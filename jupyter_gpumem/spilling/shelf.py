"""Decide which storages leave the GPU, and bring back those that are needed."""

import contextlib
import time
from collections.abc import Callable, Iterator

from .ledger import Entry, Ledger
from .memory import Machine, Memory

# Each eviction frees at least this fraction of the room, since a small one costs nearly as much.
_LEAST_TO_FREE = 1 / 32
_MOST_OF_THE_NET = 3 / 4


class Shelf:
    """It makes every move of a cell, and counts them."""

    def __init__(
        self,
        ledger: Ledger,
        machine: Machine,
        on_first_move: Callable[[], None],
        on_shortage: Callable[[Memory, int], None],
    ) -> None:
        self.has_moved = False
        self.moved = 0  # These bytes have gone to or from CPU RAM.
        self.seconds = 0.0
        self._ledger = ledger
        self._machine = machine
        self._on_first_move = on_first_move
        self._on_shortage = on_shortage

    def note_that_some_are_out(self) -> None:
        """Say so once, when the cell first moves a tensor or meets one in CPU RAM."""
        if not self.has_moved:
            self.has_moved = True
            self._on_first_move()

    def evict(self, memory: Memory, wanted: int, even_in_use: bool = False) -> bool:
        """Move the coldest storages out. Return False if none could go."""
        if not self._machine.may_move_now():
            return False
        self._on_shortage(memory, wanted)
        with self._moving(memory):
            return self._evict(memory, wanted, even_in_use)

    def make_room(self, memory: Memory, size: int) -> bool:
        """Evict until a block of this size fits. Return False if that cannot be done."""
        with memory.measuring_nothing():
            has_room = memory.has_room(size)
        if has_room:
            return True
        if not self._machine.may_move_now():
            return False
        self._on_shortage(memory, size)
        with self._moving(memory):
            return self._make_room(memory, size)

    def make_room_for_the_driver(self, memory: Memory) -> None:
        while memory.driver_is_short() and self.evict(memory, 0):
            pass

    def widen_the_net(self, memory: Memory, size: int) -> None:
        with self._moving(memory):
            memory.replace_the_net(size)

    def use_in_place(self, entries: list[Entry]) -> None:
        """A kernel that works on CPU RAM moves those bytes over the bus all the same."""
        self.moved += sum(entry.size for entry in set(entries) if entry.is_out)

    def take_from_the_net(self, entries: list[Entry]) -> None:
        """Results that the net has caught move to the GPU, which frees the net for the next."""
        self.note_that_some_are_out()
        self._on_shortage(entries[0].memory, 0)
        self.moved += sum(entry.size for entry in entries)
        self._bring_back_what_fits(entries)
        for entry in entries:
            if entry.is_out:
                self._free_the_net_of(entry)

    def _free_the_net_of(self, entry: Entry) -> None:
        memory = entry.memory
        storage = self._ledger.movable_storage(entry)
        if entry.size > _MOST_OF_THE_NET * memory.net_size:
            # It keeps the old net, since a copy would take as much RAM again.
            self.widen_the_net(memory, 0)
        elif storage is not None and self._machine.may_move_now():
            with self._moving(memory):
                memory.move_out(storage)

    def bring_back(self, entries: list[Entry]) -> None:
        """Bring back one operation's tensors. It uses those that do not fit where they are."""
        out = [entry for entry in dict.fromkeys(entries) if entry.is_out]
        if out:
            self._bring_back_what_fits(out)
            self.use_in_place(out)

    def _bring_back_what_fits(self, entries: list[Entry]) -> None:
        """Half of the GPU stays for the results of the operation."""
        if not self._machine.may_move_now():
            return
        memory = entries[0].memory
        allowance = memory.room // 2
        with self._moving(memory):
            for entry in entries:
                fits = entry.memory is memory and entry.size <= allowance
                if fits and self._bring_back(entry):
                    allowance -= entry.size

    def _bring_back(self, entry: Entry) -> bool:
        storage = self._ledger.movable_storage(entry)
        if storage is None or not self._make_room(entry.memory, storage.nbytes()):
            return False
        entry.memory.move_in(storage)
        entry.is_out = entry.memory.is_out(storage)
        self.moved += storage.nbytes()
        return True

    def _make_room(self, memory: Memory, size: int) -> bool:
        while not memory.has_room(size):
            if not self._evict(memory, size, even_in_use=False):
                return False
        return True

    def _evict(self, memory: Memory, wanted: int, even_in_use: bool) -> bool:
        wanted = max(wanted, int(memory.room * _LEAST_TO_FREE))
        freed = 0
        for entry in self._ledger.coldest_first(memory):
            if freed >= wanted:
                break
            if entry.last_use == self._ledger.now and not even_in_use:
                continue
            storage = self._ledger.movable_storage(entry)
            if storage is None:
                continue
            memory.move_out(storage)
            entry.is_out = True
            entry.size = storage.nbytes()
            freed += entry.size
            self.moved += entry.size
        return freed > 0

    @contextlib.contextmanager
    def _moving(self, memory: Memory) -> Iterator[None]:
        self._machine.require_to_be_alone()
        self.note_that_some_are_out()
        started = time.perf_counter()
        try:
            with memory.moving():
                yield
            # A thread that has woken meanwhile may have met a tensor half way.
            self._machine.require_to_be_alone()
        finally:
            self.seconds += time.perf_counter() - started
