"""Run `park`, which moves every storage off the GPUs until `resume`."""

import gc
import threading
from collections import defaultdict
from dataclasses import dataclass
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
from . import forecast, messages, parcels, placing
from .mover import Mover
from .parcels import Parcel
from .transaction import Transaction, complete_search, give_threads_time


@dataclass
class _Parking:
    """What one search has found out. It is predicted at first, and measured after the move."""

    parcels: list[Parcel]
    bytes: int
    folder: Path | None  # The copies go to CPU RAM if this is None.
    freed: int
    allocated_freed: int
    left: list[Left]  # This does not include the unreachable blocks.
    unreachable: dict[int, int]  # No Python object uses these blocks. Their sizes are by address.
    already_parked: int
    threads: tuple[str, ...]  # These threads can reach a tensor that moves.
    moves_weights: bool
    has_garbage: bool
    clears_autocast: bool
    clears_workspaces: bool


def park(mover: Mover, dry_run: bool, woken: threading.Event | None = None) -> Parked:
    """An idle kernel that parks itself passes `woken`, which is set when the user returns."""
    if not runtime.started():
        return Parked(dry_run, bytes=0, freed=0, allocated_freed=0)
    with collector.paused(), Transaction("park", mover.progress, woken) as transaction:
        reason = memory_map.why_no_map()
        if reason:
            raise GpumemError(messages.cannot_park(reason, mover.wording))
        parking = _plan(mover)
        if dry_run:
            return _result(parking, dry_run=True)
        _refuse_if_in_use(parking, transaction, is_automatic=woken is not None)
        _move(parking, transaction, messages.guard_error(mover.wording))
        _clear_caches(parking)
        _measure(parking, transaction)
        return transaction.finish(_result(parking, dry_run=False))


def _plan(mover: Mover) -> _Parking:
    with complete_search(mover) as snapshot:
        plan = Planner(snapshot).plan("park", [])
        moving = snapshot.graph.blocks_of(plan.moved)
        clears_workspaces = not snapshot.why_workspaces_stay
        freed_blocks = set(plan.freed)
        if clears_workspaces:
            freed_blocks |= snapshot.workspaces
        outgoing = _parcels(snapshot, moving, mover)
        size = parcels.bytes_to_copy(outgoing)
        unreachable = snapshot.unfound - snapshot.cuda_graph_blocks
        return _Parking(
            parcels=outgoing,
            bytes=size,
            folder=placing.place_to_park(size, mover.wording),
            freed=snapshot.blocks.cache(freed_blocks).releasable,
            allocated_freed=snapshot.blocks.bytes_of(freed_blocks),
            left=_left(snapshot, plan),
            unreachable=_sizes_of(unreachable, snapshot.blocks.sizes),
            already_parked=moved.parked_bytes(),
            threads=tuple(reach.threads_that_reach(mover.roots, moving)),
            moves_weights=any(map(snapshot.is_weight, plan.moved)),
            has_garbage=plan.freed != moving,
            clears_autocast=snapshot.autocast_may_cache,
            clears_workspaces=clears_workspaces,
        )


def _parcels(snapshot: HeapSnapshot, blocks: set[int], mover: Mover) -> list[Parcel]:
    origins = mover.origins.of(snapshot.blocks.sizes)
    libraries = _libraries_holding(snapshot)
    needs_new_storages = not guards.can_be_lifted()
    outgoing = []
    for address in blocks:
        users = snapshot.graph.users[address]
        storage = snapshot.object(snapshot.index.storage_of[users[0]])
        entry = Moved(
            snapshot.blocks.device_of[address],
            storage.nbytes(),
            origin=origins[address],
            libraries=libraries.get(address, ()),
        )
        tensors_to_rebind = []
        if needs_new_storages:
            tensors_to_rebind = list(map(snapshot.object, users))
        outgoing.append(Parcel.whole(storage, entry, tensors_to_rebind))
    return outgoing


def _libraries_holding(snapshot: HeapSnapshot) -> dict[int, set[str]]:
    """Find the packages that hold each block. What only C code refers to counts as PyTorch's."""
    graph = snapshot.graph
    packages = defaultdict(set)
    for root in (*graph.roots_from(Source.LIBRARY), *graph.roots_from(Source.NATIVE)):
        package = (root.module or "torch").partition(".")[0]
        for address in graph.blocks_under([id(root)]):
            packages[address].add(package)
    return packages


def _left(snapshot: HeapSnapshot, plan: Plan) -> list[Left]:
    left = list(forecast.left_by(snapshot, plan))
    in_cuda_graphs = snapshot.unfound & snapshot.cuda_graph_blocks
    if in_cuda_graphs:
        size = snapshot.blocks.bytes_of(in_cuda_graphs)
        left.append(Left(NO_OBJECT, size, obstacles.CUDA_GRAPH))
    if snapshot.workspaces and snapshot.why_workspaces_stay:
        size = snapshot.blocks.bytes_of(snapshot.workspaces)
        left.append(Left("cuBLAS workspaces", size, snapshot.why_workspaces_stay))
    return left


def _sizes_of(addresses: set[int], sizes: dict[int, int]) -> dict[int, int]:
    return {address: sizes.get(address, 0) for address in addresses}


def _refuse_if_in_use(parking: _Parking, transaction: Transaction, is_automatic: bool) -> None:
    """A training step that lost its weights half way would leave them half updated."""
    if parking.threads and is_automatic:
        raise GpumemError(messages.THREAD_AT_WORK)
    if parking.threads:
        give_threads_time()
    needs_a_quiet_gpu = parking.moves_weights or is_automatic
    if needs_a_quiet_gpu and transaction.has_seen_allocations():
        raise GpumemError(messages.THREAD_AT_WORK)


def _move(parking: _Parking, transaction: Transaction, guard_error: str) -> None:
    """The guards go on first, so that no other thread can write after the copy."""
    meter = transaction.start_copying("Parking", parking.bytes)
    guarded: list[Parcel] = []
    transaction.undo.callback(_unguard, guarded)
    with tensors.undisturbed():
        for parcel in parking.parcels:
            guarded.append(parcel)
            parcel.guard(guard_error)
        if caches.another_thread_may_compute():
            give_threads_time()
        for parcel in guarded:
            # Another thread has made a view since the search, and that view would not follow.
            if tensors.reader().storage_users(parcel.source):
                raise GpumemError(messages.THREAD_AT_WORK)
        parcels.copy_out(guarded, meter.advance, parking.folder)
    transaction.commit()
    for parcel in guarded:
        parcel.leave_parked()
    parking.parcels.clear()
    if parking.moves_weights:
        guards.stop_optimizers(guard_error)


def _unguard(guarded: list[Parcel]) -> None:
    with tensors.undisturbed():
        while guarded:
            guarded.pop().unguard()


def _clear_caches(parking: _Parking) -> None:
    caches.clear(parking.clears_autocast, parking.clears_workspaces)
    if parking.has_garbage:
        gc.collect()
    allocator.empty_cache()


def _measure(parking: _Parking, transaction: Transaction) -> None:
    parking.freed, parking.allocated_freed = transaction.freed()
    # Some unreachable blocks may have belonged to a cache that has just been cleared.
    parking.unreachable = _sizes_of(set(parking.unreachable), memory_map.read().sizes)


def _result(parking: _Parking, dry_run: bool) -> Parked:
    left = list(parking.left)
    unreachable_bytes = sum(parking.unreachable.values())
    if unreachable_bytes:
        left.append(Left(NO_OBJECT, unreachable_bytes, obstacles.UNREACHABLE))
    left.sort(key=lambda place: -place.bytes)
    on_disk = None
    if parking.folder is not None:
        on_disk = str(parking.folder)
    return Parked(
        dry_run,
        bytes=parking.bytes,
        freed=parking.freed,
        allocated_freed=parking.allocated_freed,
        left=forecast.causes_first(left),
        on_disk=on_disk,
        _earlier=parking.already_parked,
        _threads=parking.threads,
    )
