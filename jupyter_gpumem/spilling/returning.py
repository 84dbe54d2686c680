"""Bring spilled tensors back to their GPUs, after a spill or for `resume`.

A tensor is valid in either place, so this moves as many as fit, and has nothing to undo.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..holders import snapshot as snapshots
from ..holders.clock import Clock
from ..holders.roots import RootProvider
from ..holders.snapshot import HeapSnapshot
from ..pytorch import allocator, memory_map, oom, peaks, spilled
from ..results.actions import SPILLED_TENSORS, Left
from ..tracking.origins import Origins
from . import dating, ram, survey, threads
from .gpu import Gpu, move, moving_on

_NO_ROOM = "the GPU has no room for them, beside the fifth that stays free for computing"
# If not all fits, this share of the GPU stays free, so that later cells can still compute.
_WORKING_ROOM = 1 / 5
# The allocator cannot fill a GPU to its last byte.
_USABLE = 0.97


class Returned(NamedTuple):
    """What has come back, or would."""

    by_device: Counter[int]
    left: list[Left]


def settle(gpu: Gpu, movable: list[Any]) -> int:
    """Give the GPU to the first of these storages that fit. Return how many bytes moved."""
    here = _on(gpu.index, movable)
    resident = [storage for storage in here if not ram.holds(storage)]
    spare = _room_to_spare(gpu.index, _bytes_of(here) - _bytes_of(resident))
    wanted = _first_that_fit(here, spare + _bytes_of(resident))
    leaving = [storage for storage in resident if storage not in wanted]
    with gpu.moving():
        for storage in leaving:
            gpu.move_out(storage)
        gpu.empty_cache()
    return _bytes_of(leaving) + _move_in(list(filter(ram.holds, wanted)), gpu.index)


def resume(
    roots: RootProvider,
    origins: Origins,
    choose: Callable[[HeapSnapshot], set[int]] | None,
    dry_run: bool,
) -> Returned:
    """`choose` gives the blocks that are wanted. Without it, all are."""
    with snapshots.take_spilled(roots, Clock()) as snapshot:
        movable, fixed = survey.of(snapshot)
        sizes = snapshot.blocks.sizes
        wanted = set(sizes)
        if choose:
            wanted &= choose(snapshot)
    staying: Counter[str] = Counter()
    for address in wanted.intersection(fixed):
        staying[fixed[address]] += sizes[address]
    storages = [storage for address, storage in movable.items() if address in wanted]
    if storages and not dry_run:
        threads.require_none_on_the_gpu()

    returned: Counter[int] = Counter()
    for index in {storage.device.index for storage in storages}:
        here = _on(index, storages)
        coming = list(_first_that_fit(here, _room_to_spare(index, _bytes_of(here))))
        if dry_run:
            returned[index] = _bytes_of(coming)
        else:
            returned[index] = _move_in(coming, index)
        staying[_NO_ROOM] += _bytes_of(here) - returned[index]
    if not dry_run:
        dating.tell(origins, storages)
    left = [Left(SPILLED_TENSORS, size, reason) for reason, size in staying.items() if size]
    return Returned(+returned, left)


def _room_to_spare(index: int, waiting: int) -> int:
    """Return how many of the waiting bytes may come back. A shortage makes that negative."""
    capacity = allocator.capacity(index)
    free = capacity - allocator.counters()[index].allocated
    in_gaps = memory_map.read().cache(device=index).unreleasable
    if waiting <= _USABLE * (free - in_gaps):
        return waiting
    return int(free - _WORKING_ROOM * capacity)


def _first_that_fit(storages: list[Any], room: int) -> dict[Any, None]:
    """The result is a set that keeps its order."""
    fitting: dict[Any, None] = {}
    for storage in storages:
        if storage.nbytes() <= room:
            room -= storage.nbytes()
            fitting[storage] = None
    return fitting


def _move_in(storages: list[Any], index: int) -> int:
    """Return how many bytes came back. Another process may have taken the room meanwhile."""
    if not storages:
        return 0
    spilled.note_an_episode()
    returned = 0
    with oom.expected(), peaks.keeper.installed(), moving_on(index):
        for storage in storages:
            try:
                move(storage)
            except torch.OutOfMemoryError:
                continue
            returned += storage.nbytes()
    spilled.give_back_free_ram()
    return returned


def _on(index: int, storages: list[Any]) -> list[Any]:
    return [storage for storage in storages if storage.device.index == index]


def _bytes_of(storages: list[Any]) -> int:
    return sum(storage.nbytes() for storage in storages)
