"""`park`: move every storage off the cards, until `resume`."""

import gc
import threading
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import GpumemError
from ..holders import obstacles, reach
from ..holders.plans import Plan, Planner
from ..holders.roots import Source
from ..holders.snapshot import HeapSnapshot
from ..interpreter import collector
from ..pytorch import allocator, caches, guards, memory_map, moved, runtime, tensors
from ..pytorch.moved import Moved
from ..results.actions import NO_OBJECT, Left, Parked
from ..units import listed
from . import forecast, parcels, placing
from .mover import THREAD_AT_WORK, Mover, give_threads_time
from .parcels import Parcel
from .transaction import Transaction


@dataclass
class _Parking:
    parcels: list[Parcel]
    forecast: Parked
    unfound: set[int]  # No Python object uses these blocks, and some may go with a cache.
    has_weights: bool
    has_garbage: bool
    clears_autocast: bool
    clears_workspaces: bool


def park(mover: Mover, dry_run: bool, woken: threading.Event | None = None) -> Parked:
    """`woken` is given for an idle kernel. The user's return sets it."""
    if not runtime.started():
        return Parked(dry_run, bytes=0, freed=0, allocated_freed=0)
    with collector.paused(), Transaction("park", mover.progress, woken) as transaction:
        if reason := memory_map.why_no_map():
            keep = mover.wording.mention("release", "--keep")
            raise GpumemError(f"Cannot park: {reason}. {keep} works under any allocator.")
        parking = _plan(mover)
        if dry_run:
            return parking.forecast
        _refuse_if_in_use(parking, transaction, is_unasked=woken is not None)
        _move(parking, transaction, mover.guard_message)
        _clear_caches(parking)
        freed, allocated_freed = transaction.freed()
        left = [place for place in parking.forecast.left if place.reason != obstacles.UNREACHABLE]
        left += _unreachable(parking.unfound, memory_map.read().sizes)
        result = replace(parking.forecast, freed=freed, allocated_freed=allocated_freed)
        return transaction.finish(replace(result, dry_run=False, left=_largest_first(left)))


def _plan(mover: Mover) -> _Parking:
    with mover.search() as snapshot:
        plan = Planner(snapshot).plan("park", [])
        moving = snapshot.graph.blocks_of(plan.moved)
        going = plan.freed | (set() if snapshot.why_workspaces_stay else snapshot.workspaces)
        unfound = snapshot.unfound - snapshot.cuda_graph_blocks
        outgoing = _parcels(snapshot, moving, mover)
        size = parcels.bytes_to_copy(outgoing)
        folder = placing.place_to_park(size, mover.wording)
        result = Parked(
            dry_run=True,
            bytes=size,
            freed=snapshot.blocks.cache(going).releasable,
            allocated_freed=snapshot.blocks.bytes_of(going),
            left=_left(snapshot, plan, unfound),
            on_disk=None if folder is None else str(folder),
            _earlier=moved.parked_bytes(),
            _threads=tuple(reach.threads_that_reach(mover.roots, moving)),
        )
        return _Parking(
            outgoing,
            result,
            unfound,
            has_weights=any(map(snapshot.is_weight, plan.moved)),
            has_garbage=plan.freed != moving,
            clears_autocast=snapshot.autocast_may_cache,
            clears_workspaces=not snapshot.why_workspaces_stay,
        )


def _parcels(snapshot: HeapSnapshot, blocks: set[int], mover: Mover) -> list[Parcel]:
    cells, libraries = mover.origins.of(snapshot.blocks.sizes), _libraries_holding(snapshot)
    rebinds = not guards.can_be_lifted()
    found = []
    for address in blocks:
        users = snapshot.graph.users[address]
        storage = snapshot.object(snapshot.index.storage_of[users[0]])
        card = snapshot.blocks.device_of[address]
        entry = Moved(
            card, storage.nbytes(), origin=cells[address], libraries=libraries.get(address, ())
        )
        following = [snapshot.object(node) for node in users] if rebinds else []
        found.append(Parcel.whole(storage, entry, following))
    return found


def _libraries_holding(snapshot: HeapSnapshot) -> dict[int, set[str]]:
    """The packages that hold each block. What only C code refers to counts as PyTorch's."""
    graph, found = snapshot.graph, defaultdict(set)
    for root in (*graph.roots_from(Source.LIBRARY), *graph.roots_from(Source.NATIVE)):
        for address in graph.blocks_under([id(root)]):
            found[address].add((root.module or "torch").partition(".")[0])
    return found


def _refuse_if_in_use(parking: _Parking, transaction: Transaction, is_unasked: bool) -> None:
    """A step that finds its weights gone half way leaves them half updated."""
    threads = parking.forecast._threads
    if threads and is_unasked:
        raise GpumemError(f"{listed(threads)} may use the GPU.")
    if threads:
        give_threads_time()
    if transaction.has_seen_allocations() and (parking.has_weights or is_unasked):
        raise GpumemError(THREAD_AT_WORK)


def _move(parking: _Parking, transaction: Transaction, message: str) -> None:
    """The guards go on first, so that no thread's write can come after the copy."""
    meter = transaction.start_copying("Parking", parking.forecast.bytes)
    guarded: list[Parcel] = []
    transaction.undo.callback(_unguard, guarded)
    with tensors.undisturbed():
        for parcel in parking.parcels:
            guarded.append(parcel)
            parcel.guard(message)
        if caches.another_thread_may_compute():
            give_threads_time()
        if any(tensors.reader().storage_users(parcel.source) for parcel in guarded):
            raise GpumemError(THREAD_AT_WORK)  # It has made a view, which would not follow.
        folder = parking.forecast.on_disk
        parcels.copy_out(guarded, meter.advance, Path(folder) if folder else None)
    transaction.commit()
    for parcel in guarded:
        parcel.leave_parked()
    parking.parcels.clear()
    if parking.has_weights:
        guards.stop_optimizers(message)


def _unguard(guarded: list[Parcel]) -> None:
    with tensors.undisturbed():
        while guarded:
            guarded.pop().unguard()


def _clear_caches(parking: _Parking) -> None:
    caches.clear(parking.clears_autocast, parking.clears_workspaces)
    if parking.has_garbage:
        gc.collect()
    allocator.empty_cache()


def _left(snapshot: HeapSnapshot, plan: Plan, unfound: set[int]) -> tuple[Left, ...]:
    blocks = snapshot.blocks
    left = [*forecast.left_by(snapshot, plan), *_unreachable(unfound, blocks.sizes)]
    if in_graphs := snapshot.unfound - unfound:
        left.append(Left(NO_OBJECT, blocks.bytes_of(in_graphs), obstacles.CUDA_GRAPH))
    if snapshot.workspaces and snapshot.why_workspaces_stay:
        size = blocks.bytes_of(snapshot.workspaces)
        left.append(Left("cuBLAS workspaces", size, snapshot.why_workspaces_stay))
    return _largest_first(left)


def _unreachable(unfound: set[int], sizes: dict[int, int]) -> list[Left]:
    size = sum(sizes.get(address, 0) for address in unfound)
    return [Left(NO_OBJECT, size, obstacles.UNREACHABLE)] if size else []


def _largest_first(left: list[Left]) -> tuple[Left, ...]:
    return forecast.causes_first(sorted(left, key=lambda place: -place.bytes))
