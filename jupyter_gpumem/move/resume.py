"""`resume`: bring back what `park` or `offload` moved, each storage to its own card."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..holders import obstacles, targets
from ..holders import snapshot as snapshots
from ..holders.clock import Clock
from ..holders.snapshot import HeapSnapshot
from ..interpreter import collector
from ..pytorch import moved, tensors
from ..pytorch.moved import Moved
from ..results.actions import Left, Resumed
from . import placing
from .mover import Mover
from .placing import NoRoom
from .returns import Return, bring_back
from .transaction import Transaction


def resume(mover: Mover, names: Sequence[str], dry_run: bool) -> Resumed:
    for name in names:
        targets.check_early(mover.roots, name)
    entries, parked = moved.entries(), moved.parked()
    try:
        if parked and len(parked) < len(entries) and not names:
            return _all_or_what_is_parked(mover, dry_run)
        return resume_among(mover, entries, names, dry_run)
    except NoRoom as error:
        part = mover.wording.mention("resume", "NAME")
        raise NoRoom(f"{error} Nothing was changed. {part} brings back a part.") from None


def _all_or_what_is_parked(mover: Mover, dry_run: bool) -> Resumed:
    """The user may have offloaded a part because it does not fit beside the rest."""
    try:
        return resume_among(mover, moved.entries(), (), dry_run)
    except NoRoom:
        return resume_among(mover, moved.parked(), (), dry_run)


def resume_among(
    mover: Mover, entries: dict[int, Moved], names: Sequence[str] = (), dry_run: bool = False
) -> Resumed:
    if not entries:
        return Resumed(dry_run, 0)
    with collector.paused(), Transaction("resume", mover.progress) as transaction:
        present = moved.entries()  # Another thread may have resumed some meanwhile.
        entries = {
            handle: entry for handle, entry in entries.items() if present.get(handle) is entry
        }
        returns, left = _plan(mover, entries, names)
        forecast = _forecast(returns, left)
        placing.check([(back.entry.card, back.entry.bytes) for back in returns])
        if dry_run:
            return forecast
        meter = transaction.start_copying("Resuming", forecast.bytes)
        transaction.undo.callback(placing.give_back)
        with tensors.undisturbed():
            cells = bring_back(returns, meter)
        transaction.commit()
        mover.origins.restore(cells)
        return transaction.finish(replace(forecast, dry_run=False))


def _plan(
    mover: Mover, entries: dict[int, Moved], names: Sequence[str]
) -> tuple[list[Return], list[Left]]:
    if not names and all(entry.keeps_its_storage for entry in entries.values()):
        return _keeping_their_storages(entries), []
    with snapshots.take_moved(mover.roots, entries, Clock(progress=mover.progress)) as snapshot:
        if names:
            entries = {handle: entries[handle] for handle in _blocks_named(snapshot, mover, names)}
        returns, exported = _keeping_their_storages(entries), 0
        for handle, entry in entries.items():
            nodes = _tensors_to_rebind(snapshot, handle, entry)
            if not entry.is_parked and any(obstacles.may_be_exported(snapshot, n) for n in nodes):
                exported += entry.bytes
            elif nodes:
                storage: Any = entry.storage()
                entry.bytes = storage.nbytes()  # It may have been resized on the CPU.
                returns.append(Return(storage, entry, [*map(snapshot.object, nodes)]))
    left = [Left("offloaded tensors", exported, obstacles.EXPORTED)] if exported else []
    return returns, left


def _blocks_named(snapshot: HeapSnapshot, mover: Mover, names: Sequence[str]) -> set[int]:
    """A weight that is named without its module brings the rest of its model."""
    named = [targets.resolve(snapshot, mover.roots.variable_names(), name) for name in names]
    below = snapshot.graph.below(targets.nodes_of(named))
    return snapshot.graph.blocks_under([*below, *snapshot.models_of_loose_weights(below)])


def _keeping_their_storages(entries: dict[int, Moved]) -> list[Return]:
    returns = []
    for entry in entries.values():
        storage = entry.storage()
        if entry.keeps_its_storage and storage is not None:
            returns.append(Return(storage, entry))
    return returns


def _tensors_to_rebind(snapshot: HeapSnapshot, handle: int, entry: Moved) -> list[int]:
    """A view or an array that was taken on the CPU stays there, as it would after `.cuda()`."""
    if entry.keeps_its_storage:
        return []
    users = [n for n in snapshot.graph.users.get(handle, ()) if n in snapshot.index.tensors]
    if entry.is_parked or not users:
        return users
    is_shared_with_numpy = not tensors.reader().dense_storage(snapshot.object(users[0])).resizable()
    if is_shared_with_numpy:
        users = [node for node in users if node not in snapshot.unseen.from_python]
    if entry.tensors is None:
        return users
    return [node for node in users if snapshot.object(node)._cdata in entry.tensors]


def _forecast(returns: list[Return], left: list[Left]) -> Resumed:
    returning = {back.entry for back in returns}
    staying = [entry for entry in moved.entries().values() if entry not in returning]
    return Resumed(
        dry_run=True,
        bytes=sum(entry.bytes for entry in returning),
        left=tuple(left),
        _cards=tuple(sorted({entry.card for entry in returning})),
        _still_parked=sum(entry.bytes for entry in staying if entry.is_parked),
        _still_offloaded=sum(entry.bytes for entry in staying if not entry.is_parked),
    )
