"""Replay one card's recorded events, to know its blocks at a past moment.

The ring has only the latest events. But a free carries the stack that allocated its block, and so
does a live block, so older blocks are known too.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from ..pytorch import memory_map, runtime
from ..pytorch.stacks import Phase, Stack, StackReader, is_on_autograds_thread

Raw = dict[str, Any]  # an event or a block, as in a snapshot

_ALLOC, _FREE = "alloc", "free_requested"
_SEGMENT_SIGNS = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


class Lifetime(enum.IntEnum):
    """How long a block of the backward pass or the optimizer's step lasted."""

    SHORT = enum.auto()
    WHOLE_PHASE = enum.auto()  # past the last allocation in it
    LONGER = enum.auto()  # past the first one after it


@dataclass(slots=True)
class LiveBlock:
    """A block at the moment."""

    address: int
    requested: int
    size: int | None  # events lack it, and it can be up to 1 MiB more than was requested
    stack: Stack
    phase: Phase
    is_recorded: bool  # whether its allocation is among the events
    is_still_alive: bool
    tag: str = ""
    lifetime: Lifetime = Lifetime.LONGER
    ends_in_backward: bool = False
    # It is far larger than any other block, and is freed before anything is computed from it.
    is_scratch: bool = False
    started_by: Stack = ()  # on autograd's thread: the last allocation before the pass


class Moment(NamedTuple):
    """One card at one time."""

    time: float | None  # since the epoch; None if it is before the first event
    blocks: list[LiveBlock]
    newest: LiveBlock | None


class Level(NamedTuple):
    """One card after an event."""

    time: float
    allocated: int
    reserved: int


class _Run(NamedTuple):
    """Allocations of one phase in a row, by their indices."""

    first: int
    last: int
    following: int  # the next allocation of another


def read() -> list["Replay"]:
    """One for each card. Pause the collector for as long as they live."""
    with memory_map.without_importing_the_compiler():
        snapshot = runtime.loaded().cuda.memory._snapshot()
    traces = snapshot["device_traces"]
    return [Replay(trace, snapshot["segments"], card) for card, trace in enumerate(traces)]


def read_blocks_only() -> dict[int, LiveBlock]:
    """Those of all the cards now, by address."""
    segments, stacks = memory_map.raw_segments(), StackReader()
    blocks = (block for segment in segments for block in _live_blocks(segment))
    return {block["address"]: _old_block(block, stacks) for block in blocks}


def _live_blocks(segment: Raw) -> list[Raw]:
    return [block for block in segment["blocks"] if block["state"] == "active_allocated"]


def _old_block(block: Raw, stacks: StackReader) -> LiveBlock:
    sizes = block["requested_size"], block["size"]
    stack, phase = stacks.read(block.get("frames", []))
    return LiveBlock(block["address"], *sizes, stack, phase, is_recorded=False, is_still_alive=True)


class Replay:
    """A position is the number of allocations and frees that have happened."""

    def __init__(self, trace: list[Raw], segments: list[Raw], card: int) -> None:
        segments = [each for each in segments if each["device"] == card]
        self._trace, self._stacks = trace, StackReader()
        self._events = [each for each in trace if each["action"] in (_ALLOC, _FREE)]
        self._alive = {block["address"]: block for s in segments for block in _live_blocks(s)}
        self._reserved = sum(each["total_size"] for each in segments)

    def __len__(self) -> int:
        return len(self._events)

    @property
    def has_stacks(self) -> bool:
        return any(each.get("frames") for each in self._events)

    def keep_last(self, count: int) -> None:
        """The events before those are not the span's."""
        if 0 <= count < len(self._events):
            self._trace = self._trace[_index_of(self._events[-count - 1], self._trace) + 1 :]
            self._events = self._events[len(self._events) - count :]

    def highest(self) -> Moment:
        changes = list(accumulate(map(_change, self._events), initial=0))
        return self._moment(changes.index(max(changes)))

    def last_failure(self) -> Moment | None:
        later = 0
        for event in reversed(self._trace):
            if event["action"] == "oom":
                moment = self._moment(len(self._events) - later)
                stack, phase = self._stacks.read(event.get("frames", []))
                refused = LiveBlock(0, event["size"], None, stack, phase, True, False)
                refused.started_by = self._last_python_stack(len(self._events) - later)
                return Moment(_time(event), moment.blocks, refused)
            later += event["action"] in (_ALLOC, _FREE)
        return None

    def levels(self) -> Iterator[Level]:
        """After each event. They lack the allocator's rounding of blocks that are gone."""
        allocated = sum(block["size"] for block in self._alive.values())
        allocated -= sum(map(_change, self._events))
        changes = [_SEGMENT_SIGNS.get(each["action"], 0) * each["size"] for each in self._trace]
        reserved = self._reserved - sum(changes)
        for event, change in zip(self._trace, changes, strict=True):
            reserved += change
            if event["action"] in (_ALLOC, _FREE):
                allocated += _change(event)
            yield Level(_time(event), max(0, allocated), reserved)

    def made_and_alive(self) -> set[int]:
        """The live blocks that these events allocated."""
        return set(self._births(len(self._events)))

    def _moment(self, position: int) -> Moment:
        born, freed = self._births(position), self._first_frees(position)
        made_later = {each["addr"] for each in self._events[position:] if each["action"] == _ALLOC}
        addresses = born.keys() | freed.keys() | (self._alive.keys() - made_later)
        blocks = {at: self._block(at, born.get(at), freed.get(at)) for at in addresses}
        runs = {phase: self._run_at(position, phase) for phase in (Phase.BACKWARD, Phase.OPTIMIZER)}
        backward_pass = self._next_backward_pass(position)
        for address, end in freed.items():
            block, run = blocks[address], runs.get(blocks[address].phase)
            block.ends_in_backward = end in backward_pass
            if run and born.get(address, -1) >= run.first and end < run.following:
                block.lifetime = Lifetime.SHORT if end < run.last else Lifetime.WHOLE_PHASE
        self._note_who_started(blocks, born)
        if position == 0:
            return Moment(None, list(blocks.values()), None)
        last_event = self._events[position - 1]
        newest = blocks.get(last_event["addr"])
        following = self._events[position : position + 1]
        if newest and following and following[0]["addr"] == newest.address:
            others = [block.requested for block in blocks.values() if block is not newest]
            newest.is_scratch = newest.requested > 2 * max(others, default=0)
        return Moment(_time(last_event), list(blocks.values()), newest)

    def _births(self, position: int) -> dict[int, int]:
        """The index of each live block's allocation, for those that have one. Oldest first."""
        born = {}
        for index, event in enumerate(self._events[:position]):
            if event["action"] == _ALLOC:
                born[event["addr"]] = index
            else:
                born.pop(event["addr"], None)
        return born

    def _first_frees(self, position: int) -> dict[int, int]:
        """The index of each live block's free, for those that have one."""
        first: dict[int, int] = {}
        for index in reversed(range(position, len(self._events))):
            first[self._events[index]["addr"]] = index
        return {at: i for at, i in first.items() if self._events[i]["action"] == _FREE}

    def _block(self, address: int, born: int | None, freed: int | None) -> LiveBlock:
        alive = self._alive.get(address) if freed is None else None
        known = born if born is not None else freed
        if known is None:
            return _old_block(self._alive[address], self._stacks)
        event = self._events[known]
        return LiveBlock(
            address,
            event["size"],
            alive["size"] if alive else None,
            *self._stacks.read(event.get("frames", [])),
            is_recorded=born is not None,
            is_still_alive=alive is not None,
            tag=event.get("user_metadata", "") if born is not None else "",
        )

    def _phases(self, indices: range) -> Iterator[tuple[int, Phase]]:
        """Of the allocations among these events."""
        for index in indices:
            if self._events[index]["action"] == _ALLOC:
                yield index, self._stacks.read(self._events[index].get("frames", []))[1]

    def _run_at(self, position: int, phase: Phase) -> _Run:
        """It is empty if the moment is not in this phase."""
        first = last = position
        for index, found in self._phases(range(position - 1, -1, -1)):
            if found is not phase:
                break
            first = index
        for index, found in self._phases(range(position, len(self._events))):
            if found is not phase:
                return _Run(first, last, index)
            last = index
        return _Run(first, last, len(self._events))

    def _next_backward_pass(self, position: int) -> range:
        for index, phase in self._phases(range(max(0, position - 1), len(self._events))):
            if phase is Phase.BACKWARD:
                return range(index, self._run_at(index, phase).last + 1)
        return range(0)

    def _note_who_started(self, blocks: dict[int, LiveBlock], born: dict[int, int]) -> None:
        searched = 0
        found: Stack = ()
        for address, index in born.items():
            if blocks[address].phase is Phase.BACKWARD:
                found = self._last_python_stack(index + 1, searched) or found
                blocks[address].started_by, searched = found, index

    def _last_python_stack(self, position: int, earliest: int = 0) -> Stack:
        """Of the last allocation that was not on autograd's thread."""
        for index in reversed(range(earliest, position)):
            event = self._events[index]
            if event["action"] == _ALLOC and event.get("frames"):
                stack, _ = self._stacks.read(event["frames"])
                if not is_on_autograds_thread(stack):
                    return stack
        return ()


def _change(event: Raw) -> int:
    size = memory_map.block_size(event["size"])
    return size if event["action"] == _ALLOC else -size


def _time(event: Raw) -> float:
    return float(event["time_us"] / 1e6)


def _index_of(event: Raw, trace: list[Raw]) -> int:
    return next(index for index in reversed(range(len(trace))) if trace[index] is event)
