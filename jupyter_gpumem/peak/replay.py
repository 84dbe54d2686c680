"""Replay one GPU's memory history, to find the blocks that were alive at a past moment.

The history is a ring that has only the latest events. Older blocks are known too, because both a
free and a live block carry the stack that allocated the block.
"""

import enum
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from ..pytorch import memory_map, raw_map, runtime, spilled
from ..pytorch.stacks import Phase, Stack, StackReader, is_on_autograds_thread

Raw = dict[str, Any]  # This is an event, a segment or a block of PyTorch's snapshot.

_ALLOC = "alloc"
_FREE = "free_requested"
_SEGMENT_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


class Lifetime(enum.IntEnum):
    """How long a block lasted, if a backward pass or an optimizer's step allocated it."""

    SHORT = enum.auto()
    WHOLE_PHASE = enum.auto()  # It outlived the last allocation of that phase.
    LONGER = enum.auto()  # It outlived the first allocation after that phase.


@dataclass(slots=True)
class LiveBlock:
    """A block that was alive at some moment."""

    address: int
    requested: int
    size: int | None  # Events lack the size, which can be up to 1 MiB more than was requested.
    stack: Stack
    phase: Phase
    is_still_alive: bool
    is_recorded: bool = False  # Its allocation is among the events.
    freed_at: float = math.inf  # This is in seconds since the epoch.
    tag: str = ""
    lifetime: Lifetime = Lifetime.LONGER
    is_freed_in_backward: bool = False
    outlives_its_step: bool = True  # It is still alive in the following step's backward pass.
    # A scratch block is far larger than any other, and is freed before the next allocation.
    is_scratch: bool = False
    # Autograd's thread has no stack, so its blocks get that of the allocation before the pass.
    stack_before_backward: Stack = ()


class Moment(NamedTuple):
    """The blocks of one GPU at one time."""

    time: float | None  # This is None for the moment before the first event.
    blocks: list[LiveBlock]
    newest: LiveBlock | None


class Level(NamedTuple):
    """The memory of one GPU after an event."""

    time: float
    allocated: int
    reserved: int


class _Run(NamedTuple):
    """Consecutive allocations of one phase, by their indices among the events."""

    first: int
    last: int
    following: int  # This is the next allocation of another phase.


def read() -> list["Replay"]:
    """Return a replay for each GPU. Keep the collector paused for as long as they live."""
    with raw_map.without_importing_the_compiler():
        snapshot = runtime.loaded().cuda.memory._snapshot()
    on_the_gpus = spilled.left_out_of(snapshot["segments"])
    replays = []
    for index, trace in enumerate(snapshot["device_traces"]):
        segments = [segment for segment in on_the_gpus if segment["device"] == index]
        replays.append(Replay(trace, segments))
    return replays


def current_blocks() -> dict[int, LiveBlock]:
    """Return the blocks that are alive now on all GPUs, by address."""
    stacks = StackReader()
    blocks = {}
    for address, block in _live_blocks(spilled.left_out_of(raw_map.raw_segments())).items():
        blocks[address] = _block_without_events(block, stacks)
    return blocks


def _live_blocks(segments: Iterable[Raw]) -> dict[int, Raw]:
    blocks = {}
    for segment in segments:
        for block in segment["blocks"]:
            if block["state"] == "active_allocated":
                blocks[block["address"]] = block
    return blocks


def _block_without_events(block: Raw, stacks: StackReader) -> LiveBlock:
    stack, phase = stacks.read(block.get("frames", []))
    return LiveBlock(
        block["address"], block["requested_size"], block["size"], stack, phase, is_still_alive=True
    )


class Replay:
    """The history of one GPU.

    The trace has every kind of entry, and the events are its allocations and frees. A position is
    the number of events that have happened.
    """

    def __init__(self, trace: list[Raw], segments: list[Raw]) -> None:
        self._trace = trace
        self._events = [entry for entry in trace if entry["action"] in (_ALLOC, _FREE)]
        self._alive = _live_blocks(segments)
        self._reserved = sum(segment["total_size"] for segment in segments)
        self._stacks = StackReader()

    def __len__(self) -> int:
        return len(self._events)

    @property
    def has_stacks(self) -> bool:
        return any(event.get("frames") for event in self._events)

    def keep_last(self, count: int) -> None:
        """Drop all but the last `count` events."""
        if not 0 <= count < len(self._events):
            return
        last_dropped = self._events[-count - 1]
        start = len(self._trace)
        while self._trace[start - 1] is not last_dropped:
            start -= 1
        self._trace = self._trace[start:]
        self._events = self._events[len(self._events) - count :]

    def highest(self) -> Moment:
        """Return the first moment at which the most memory was allocated."""
        levels = list(accumulate(map(_change, self._events), initial=0))
        return self._moment(levels.index(max(levels)))

    def last_failure(self) -> Moment | None:
        """Return the moment of the last out-of-memory error. Its newest block is the request."""
        position = len(self._events)
        for entry in reversed(self._trace):
            if entry["action"] == "oom":
                stack, phase = self._stack_and_phase(entry)
                request = LiveBlock(0, entry["size"], None, stack, phase, is_still_alive=False)
                request.stack_before_backward = self._last_python_stack(position)
                return Moment(_time(entry), self._moment(position).blocks, request)
            if entry["action"] in (_ALLOC, _FREE):
                position -= 1
        return None

    def levels(self) -> list[Level]:
        """Return the level after each entry, without the allocator's rounding of freed blocks."""
        allocated = sum(block["size"] for block in self._alive.values())
        reserved = self._reserved
        levels = []
        # Only the final level is known, so the entries are undone from the last to the first.
        for entry in reversed(self._trace):
            levels.append(Level(_time(entry), max(0, allocated), reserved))
            if entry["action"] in (_ALLOC, _FREE):
                allocated -= _change(entry)
            else:
                reserved -= _SEGMENT_SIGNS.get(entry["action"], 0) * entry["size"]
        levels.reverse()
        return levels

    def new_addresses(self) -> set[int]:
        """Return the addresses of the live blocks that these events allocated."""
        return set(self._allocations_before(len(self._events)))

    def _moment(self, position: int) -> Moment:
        allocations = self._allocations_before(position)
        frees = self._frees_after(position)
        later_events = self._events[position:]
        made_later = {event["addr"] for event in later_events if event["action"] == _ALLOC}
        blocks = {}
        for address in allocations.keys() | frees.keys() | (self._alive.keys() - made_later):
            blocks[address] = self._block(address, allocations.get(address), frees.get(address))
        self._set_lifetimes(blocks, position, allocations, frees)
        self._set_stacks_before_backward(blocks, allocations)
        if position == 0:
            return Moment(None, list(blocks.values()), None)
        last_event = self._events[position - 1]
        newest = blocks.get(last_event["addr"])
        if newest and frees.get(newest.address) == position:
            others = [block.requested for block in blocks.values() if block is not newest]
            newest.is_scratch = newest.requested > 2 * max(others, default=0)
        return Moment(_time(last_event), list(blocks.values()), newest)

    def _allocations_before(self, position: int) -> dict[int, int]:
        """Map each block that is alive at the position to its allocation's index, oldest first."""
        allocations = {}
        for index, event in enumerate(self._events[:position]):
            if event["action"] == _ALLOC:
                allocations[event["addr"]] = index
            else:
                allocations.pop(event["addr"], None)
        return allocations

    def _frees_after(self, position: int) -> dict[int, int]:
        """Map each block that is alive at the position to the index of its free, if it has one."""
        frees = {}
        for index in reversed(range(position, len(self._events))):
            event = self._events[index]
            if event["action"] == _FREE:
                frees[event["addr"]] = index
            else:
                frees.pop(event["addr"], None)
        return frees

    def _block(self, address: int, allocation: int | None, free: int | None) -> LiveBlock:
        """Describe a block from the events with these indices."""
        if allocation is not None:
            event = self._events[allocation]
        elif free is not None:
            event = self._events[free]
        else:
            return _block_without_events(self._alive[address], self._stacks)
        stack, phase = self._stack_and_phase(event)
        block = LiveBlock(address, event["size"], None, stack, phase, is_still_alive=False)
        if allocation is not None:
            block.is_recorded = True
            block.tag = event.get("user_metadata", "")
        if free is not None:
            block.freed_at = _time(self._events[free])
        elif address in self._alive:
            block.size = self._alive[address]["size"]
            block.is_still_alive = True
        return block

    def _set_lifetimes(
        self,
        blocks: dict[int, LiveBlock],
        position: int,
        allocations: dict[int, int],
        frees: dict[int, int],
    ) -> None:
        runs = {
            Phase.BACKWARD: self._run_at(position, Phase.BACKWARD),
            Phase.OPTIMIZER: self._run_at(position, Phase.OPTIMIZER),
        }
        backward_pass = self._next_backward_pass(position)
        following_pass = range(0)
        if backward_pass:
            following_pass = self._next_backward_pass(backward_pass.stop + 1)
        for address, free in frees.items():
            block = blocks[address]
            block.is_freed_in_backward = free in backward_pass
            block.outlives_its_step = bool(following_pass) and free > following_pass.start
            run = runs.get(block.phase)
            if run is None or allocations.get(address, -1) < run.first:
                continue
            if free < run.last:
                block.lifetime = Lifetime.SHORT
            elif free < run.following:
                block.lifetime = Lifetime.WHOLE_PHASE

    def _stack_and_phase(self, entry: Raw) -> tuple[Stack, Phase]:
        return self._stacks.read(entry.get("frames", []))

    def _phases(self, indices: Iterable[int]) -> Iterator[tuple[int, Phase]]:
        """Yield the index and the phase of each allocation among these events."""
        for index in indices:
            event = self._events[index]
            if event["action"] == _ALLOC:
                _, phase = self._stack_and_phase(event)
                yield index, phase

    def _run_at(self, position: int, wanted: Phase) -> _Run:
        """Return the run around the position. It is empty if the position is in another phase."""
        first = position
        for index, phase in self._phases(reversed(range(position))):
            if phase is not wanted:
                break
            first = index
        last = position
        for index, phase in self._phases(range(position, len(self._events))):
            if phase is not wanted:
                return _Run(first, last, index)
            last = index
        return _Run(first, last, len(self._events))

    def _next_backward_pass(self, position: int) -> range:
        """Return the indices of the rest of the current backward pass, or of the next one."""
        for index, phase in self._phases(range(max(0, position - 1), len(self._events))):
            if phase is Phase.BACKWARD:
                return range(index, self._run_at(index, phase).last + 1)
        return range(0)

    def _set_stacks_before_backward(
        self, blocks: dict[int, LiveBlock], allocations: dict[int, int]
    ) -> None:
        # The allocations come oldest first, so each search stops where the last one began.
        searched_up_to = 0
        stack: Stack = ()
        for address, index in allocations.items():
            if blocks[address].phase is not Phase.BACKWARD:
                continue
            newer_stack = self._last_python_stack(index + 1, searched_up_to)
            if newer_stack:
                stack = newer_stack
            blocks[address].stack_before_backward = stack
            searched_up_to = index

    def _last_python_stack(self, position: int, earliest: int = 0) -> Stack:
        """Return the stack of the last allocation that was not on autograd's thread."""
        for index in reversed(range(earliest, position)):
            event = self._events[index]
            if event["action"] == _ALLOC and event.get("frames"):
                stack, _ = self._stack_and_phase(event)
                if not is_on_autograds_thread(stack):
                    return stack
        return ()


def _change(event: Raw) -> int:
    size = memory_map.block_size(event["size"])
    return size if event["action"] == _ALLOC else -size


def _time(entry: Raw) -> float:
    return float(entry["time_us"] / 1e6)
