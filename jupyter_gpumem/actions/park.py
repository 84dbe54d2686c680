"""`park`: move every storage off the cards, until `resume`."""

import gc
import threading
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import GpumemError, InterruptedTooLate, first_line
from ..heap import frame_reach, parkable
from ..heap import snapshot as snapshots
from ..heap.clock import Clock, Progress
from ..heap.roots import RootProvider
from ..heap.snapshot import HeapSnapshot
from ..interpreter import interrupts
from ..pytorch import (
    allocator,
    caches,
    guards,
    host_copies,
    memory_map,
    moved,
    runtime,
    tensors,
    transfers,
)
from ..pytorch.allocator import Counters
from ..pytorch.moved import Moved, Mover
from ..results.actions import Left, Parked
from ..results.fixes import Wording
from ..system.spill_file import SpillFile
from ..tracking.origins import Origins
from ..units import listed
from . import room
from .progress import Meter

_TO_SEE_A_THREAD = 0.2  # seconds: for it to allocate, or to launch what it had begun


@dataclass
class _Block:
    storage: Any
    entry: Moved
    users: list[Any]  # its tensors, where there is no guard


@dataclass
class _Plan:
    blocks: list[_Block]
    staying: dict[int, parkable.Staying]
    threads: list[str]  # those that can get at GPU memory
    has_weights: bool
    has_garbage: bool
    clears_autocast: bool
    clears_workspaces: bool
    folder: Path | None  # for a spill file
    forecast: Parked


class Parker:
    """Parks for the user or, given the event that their return sets, for an idle kernel."""

    def __init__(
        self,
        roots: RootProvider,
        origins: Origins,
        wording: Wording,
        progress: Progress | None = None,
        woken: threading.Event | None = None,
    ) -> None:
        self._roots, self._origins, self._wording = roots, origins, wording
        self._progress, self._woken = progress, woken
        self._by: Mover = "idle" if woken else "park"

    def park(self, dry_run: bool) -> Parked:
        if not runtime.started():
            return Parked(dry_run, bytes=0, freed=0, allocated_freed=0)
        self._refuse_early()
        before = allocator.counters()
        try:
            plan = self._plan()
            if dry_run:
                return plan.forecast
            self._refuse_if_in_use(plan, before)
            with interrupts.deferred(self._woken) as interrupted:
                self._move(plan, interrupted)
                result = self._finish(plan, before)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("park has changed nothing.") from None
        if interrupted.is_set():
            raise InterruptedTooLate("park had gone too far to stop, and is done.", result)
        return result

    def _refuse_early(self) -> None:
        allocator.refuse_during_a_capture()
        if reason := memory_map.why_no_map():
            keep = self._wording.mention("release", "--keep")
            raise GpumemError(f"Cannot park: {reason}. {keep} works under any allocator.")

    def _plan(self) -> _Plan:
        with snapshots.take(self._roots, Clock(progress=self._progress)) as snapshot:
            if not snapshot.complete:
                raise GpumemError("Another thread is in a long backward pass. Try again after it.")
            graph, reasons = snapshot.graph, parkable.reasons_to_stay(snapshot)
            garbage = graph.freed_blocks(graph.dying_nodes({}))
            moving = graph.users.keys() - reasons.keys() - garbage
            cells = self._origins.of(snapshot.blocks.sizes)
            blocks = [self._block(snapshot, address, cells[address]) for address in moving]
            staying = parkable.staying(
                snapshot, {at: reasons[at] for at in reasons.keys() - garbage}
            )
            size = sum(block.entry.bytes for block in blocks)
            folder = room.place_to_park(size, may_spill=guards.are_available())
            going = snapshot.blocks.sizes.keys() - staying.keys()
            threads = frame_reach.threads_in_reach(snapshot) if blocks else []
            forecast = Parked(
                dry_run=True,
                bytes=size,
                freed=snapshot.blocks.cache(going).releasable,
                allocated_freed=snapshot.blocks.bytes_of(going),
                left=_left(staying, snapshot.blocks.sizes),
                on_disk=None if folder is None else str(folder),
                _earlier=moved.parked_bytes(),
                _threads=tuple(threads),
                _is_guarded=guards.are_available(),
            )
            return _Plan(
                blocks,
                staying,
                threads,
                has_weights=any(map(snapshot.is_weight, snapshot.index.block_of)),
                has_garbage=bool(garbage),
                clears_autocast=snapshot.autocast_may_cache,
                clears_workspaces=not snapshot.why_workspaces_stay,
                folder=folder,
                forecast=forecast,
            )

    def _block(self, snapshot: HeapSnapshot, address: int, cell: int | None) -> _Block:
        storage = parkable.storage_in(snapshot, address)
        entry = Moved(snapshot.blocks.device_of[address], storage.nbytes(), self._by, origin=cell)
        users = [] if guards.are_available() else snapshot.graph.users[address]
        return _Block(storage, entry, [snapshot.object(node) for node in users])

    def _refuse_if_in_use(self, plan: _Plan, before: list[Counters]) -> None:
        """A step that finds its weights gone half way leaves them half updated."""
        if plan.threads and self._by == "idle":
            raise GpumemError(f"{listed(plan.threads)} may use the GPU.")
        if plan.threads:
            time.sleep(_TO_SEE_A_THREAD)
        now, then = allocator.total(allocator.counters()), allocator.total(before)
        if now.allocations != then.allocations and (plan.has_weights or self._by == "idle"):
            raise GpumemError(
                "Another thread is at work on the GPU, and may be using these weights. Stop it "
                "first. Nothing was changed."
            )

    def _move(self, plan: _Plan, interrupted: threading.Event) -> None:
        meter = Meter("Parking", plan.forecast.bytes, self._progress, interrupted)
        try:
            with tensors.undisturbed():
                if guards.are_available():
                    self._empty_the_storages(plan, meter)
                else:
                    _point_at_copies(plan.blocks, meter)
        except (RuntimeError, MemoryError, OSError) as error:
            cause = first_line(error)
            place = "the host" if plan.folder is None else plan.folder
            raise GpumemError(f"Copying to {place} failed, and nothing changed: {cause}") from None
        finally:
            plan.blocks.clear()

    def _empty_the_storages(self, plan: _Plan, meter: Meter) -> None:
        """The guards go on first, so that no thread's write can come after the copy."""
        resume = self._wording.mention("resume")
        message = f"{guards.PARKED}: its data is off the GPU until {resume} brings it back."
        taken: list[tuple[_Block, Any]] = []
        try:
            for block in plan.blocks:
                taken.append((block, guards.take_data(block.storage, message)))
            if caches.another_thread_may_compute():
                time.sleep(_TO_SEE_A_THREAD)
            transfers.synchronize({block.entry.card for block in plan.blocks})
            copies = _copy_out([data for _, data in taken], plan.folder, meter)
        except BaseException:
            for block, data in taken:
                guards.put_data(block.storage, data)
            raise
        for block, copy in zip(plan.blocks, copies, strict=True):
            block.entry.copy = copy
            moved.add(block.storage, block.entry)
        if plan.has_weights:
            guards.stop_optimizers(message)

    def _finish(self, plan: _Plan, before: list[Counters]) -> Parked:
        if self._by == "park":  # what an idle kernel had parked no longer returns by itself
            for entry in moved.parked().values():
                entry.by = "park"
        if plan.clears_autocast:
            caches.clear_autocast()
        if plan.clears_workspaces and not caches.another_thread_may_compute():
            caches.clear_workspaces()
        if plan.has_garbage:
            gc.collect()
        allocator.empty_cache()
        old, new = allocator.total(before), allocator.total(allocator.counters())
        return replace(
            plan.forecast,
            dry_run=False,
            freed=old.reserved - new.reserved,
            allocated_freed=old.allocated - new.allocated,
            left=_left(plan.staying, memory_map.read().sizes),
        )


def _copy_out(storages: Collection[Any], folder: Path | None, meter: Meter) -> list[Any]:
    if folder is None:
        copies = [transfers.new_storage(storage.nbytes(), None) for storage in storages]
        for storage, copy in zip(storages, copies, strict=True):
            transfers.copy(storage, copy, meter.advance)
        return copies
    spill, extents = SpillFile(folder), []
    for storage in storages:
        extents.append(spill.new_extent(storage.nbytes()))
        transfers.write(storage, spill.file, meter.advance)
    spill.sync()
    return extents


def _point_at_copies(blocks: list[_Block], meter: Meter) -> None:
    """Without the guard, the tensors become CPU tensors, as in an offload."""
    transfers.synchronize({block.entry.card for block in blocks})
    copies = _copy_out([block.storage for block in blocks], None, meter)
    for block, copy in zip(blocks, copies, strict=True):
        for tensor in block.users:
            host_copies.point_at(tensor, copy)
        block.entry.tensors = frozenset(tensor._cdata for tensor in block.users)
        moved.add(copy, block.entry)


def _left(staying: dict[int, parkable.Staying], sizes: dict[int, int]) -> tuple[Left, ...]:
    totals: Counter[parkable.Staying] = Counter()
    for address in staying.keys() & sizes.keys():
        totals[staying[address]] += sizes[address]
    return tuple(Left(each.path, n, each.reason) for each, n in totals.most_common())
