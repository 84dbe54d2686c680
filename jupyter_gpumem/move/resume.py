"""Run `resume`, which brings parked, offloaded and spilled tensors back to their GPUs."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..holders import obstacles, targets
from ..holders import snapshot as snapshots
from ..holders.clock import Clock
from ..holders.snapshot import HeapSnapshot
from ..interpreter import collector
from ..pytorch import moved, spilled, tensors
from ..pytorch.moved import Moved
from ..results.actions import Left, Resumed
from . import messages, placing
from .mover import Mover
from .placing import NoRoom
from .returns import Return, bring_back, room_for
from .transaction import Transaction


def resume(mover: Mover, names: Sequence[str], dry_run: bool) -> Resumed:
    for name in names:
        targets.check_early(mover.roots, name)
    return with_spilled(_resume_moved(mover, names, dry_run), mover, names)


def with_spilled(result: Resumed, mover: Mover, names: Sequence[str] = ()) -> Resumed:
    """Also bring back the spilled tensors that fit, and add them to the result."""
    if spilled.running or not spilled.total_bytes():
        return result
    with collector.first_use():
        from ..spilling import returning

    choose = None
    if names:
        choose = functools.partial(_blocks_named, mover=mover, names=names)
    returned = returning.resume(mover.roots, mover.origins, choose, result.dry_run)
    return replace(
        result,
        bytes=result.bytes + returned.by_device.total(),
        left=(*result.left, *returned.left),
        _cards=tuple(sorted({*result._cards, *returned.by_device})),
    )


def _resume_moved(mover: Mover, names: Sequence[str], dry_run: bool) -> Resumed:
    entries = moved.entries()
    has_parked_and_offloaded = 0 < len(moved.parked()) < len(entries)
    try:
        if has_parked_and_offloaded and not names:
            return _resume_all_or_only_parked(mover, dry_run)
        return resume_among(mover, entries, names, dry_run)
    except NoRoom as error:
        raise NoRoom(messages.no_room_to_resume(error, mover.wording)) from None


def _resume_all_or_only_parked(mover: Mover, dry_run: bool) -> Resumed:
    """The user may have offloaded a part because it does not fit beside the rest."""
    try:
        return resume_among(mover, moved.entries(), (), dry_run)
    except NoRoom:
        return resume_among(mover, moved.parked(), (), dry_run)


def resume_among(
    mover: Mover, entries: dict[int, Moved], names: Sequence[str] = (), dry_run: bool = False
) -> Resumed:
    """Bring back these entries or, if there are names, only those under the names."""
    if not entries:
        return Resumed(dry_run, 0)
    with collector.paused(), Transaction("resume", mover.progress) as transaction:
        returns, left = _plan(mover, _still_moved(entries), names)
        forecast = _forecast(returns, left)
        placing.check(room_for(returns))
        if dry_run:
            return forecast
        meter = transaction.start_copying("Resuming", forecast.bytes)
        transaction.undo.callback(placing.give_back)
        with tensors.undisturbed():
            origins = bring_back(returns, meter)
        transaction.commit()
        mover.origins.restore(origins)
        return transaction.finish(replace(forecast, dry_run=False))


def _still_moved(entries: dict[int, Moved]) -> dict[int, Moved]:
    """Another thread may have resumed some entries while this one waited for its turn."""
    present = moved.entries()
    return {handle: entry for handle, entry in entries.items() if present.get(handle) is entry}


def _plan(
    mover: Mover, entries: dict[int, Moved], names: Sequence[str]
) -> tuple[list[Return], list[Left]]:
    # If all the data returns into its old storages, no tensor has to be found.
    if not names and all(entry.keeps_its_storage for entry in entries.values()):
        return _returns_in_place(entries), []

    with snapshots.take_moved(mover.roots, entries, Clock(progress=mover.progress)) as snapshot:
        if names:
            entries = {handle: entries[handle] for handle in _blocks_named(snapshot, mover, names)}
        returns = _returns_in_place(entries)
        exported_bytes = 0
        for handle, entry in entries.items():
            nodes = _tensors_to_rebind(snapshot, handle, entry)
            if not entry.is_parked and _is_any_exported(snapshot, nodes):
                exported_bytes += entry.bytes
            elif nodes:
                storage: Any = entry.storage()
                entry.bytes = storage.nbytes()  # The storage may have been resized on the CPU.
                returns.append(Return(storage, entry, list(map(snapshot.object, nodes))))
    if exported_bytes:
        return returns, [Left("offloaded tensors", exported_bytes, obstacles.EXPORTED)]
    return returns, []


def _blocks_named(snapshot: HeapSnapshot, mover: Mover, names: Sequence[str]) -> set[int]:
    """A weight that is named without its module brings the rest of its model."""
    variables = mover.roots.variable_names()
    named = [targets.resolve(snapshot, variables, name) for name in names]
    below = snapshot.graph.below(targets.nodes_of(named))
    return snapshot.graph.blocks_under([*below, *snapshot.models_of_loose_weights(below)])


def _returns_in_place(entries: dict[int, Moved]) -> list[Return]:
    returns = []
    for entry in entries.values():
        storage = entry.storage()
        if entry.keeps_its_storage and storage is not None:
            returns.append(Return(storage, entry))
    return returns


def _is_any_exported(snapshot: HeapSnapshot, nodes: list[int]) -> bool:
    return any(obstacles.may_be_exported(snapshot, node) for node in nodes)


def _tensors_to_rebind(snapshot: HeapSnapshot, handle: int, entry: Moved) -> list[int]:
    """A view or an array that was taken on the CPU stays there, as it would after `.cuda()`."""
    if entry.keeps_its_storage:
        return []
    all_users = snapshot.graph.users.get(handle, ())
    users = [node for node in all_users if node in snapshot.index.tensors]
    if entry.is_parked or not users:
        return users
    is_shared_with_numpy = not tensors.reader().dense_storage(snapshot.object(users[0])).resizable()
    returning = []
    for node in users:
        # A NumPy array keeps a tensor of its own, through a reference that the search cannot see.
        if is_shared_with_numpy and node in snapshot.unseen.from_python:
            continue
        if entry.tensors is None or snapshot.object(node)._cdata in entry.tensors:
            returning.append(node)
    return returning


def _forecast(returns: list[Return], left: list[Left]) -> Resumed:
    returning = {trip.entry for trip in returns}
    returning_bytes = 0
    cards = set()
    for entry in returning:
        returning_bytes += entry.bytes
        cards.add(entry.card)
    still_parked = 0
    still_offloaded = 0
    for entry in set(moved.entries().values()) - returning:
        if entry.is_parked:
            still_parked += entry.bytes
        else:
            still_offloaded += entry.bytes
    return Resumed(
        dry_run=True,
        bytes=returning_bytes,
        left=tuple(left),
        _cards=tuple(sorted(cards)),
        _still_parked=still_parked,
        _still_offloaded=still_offloaded,
    )
