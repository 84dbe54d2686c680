"""`resume`: bring back what `park` or `offload` moved, each storage to its own card."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import GpumemError, InterruptedTooLate, first_line
from ..heap import moved_holders, obstacles, targets
from ..heap import snapshot as snapshots
from ..heap.clock import Clock, Progress
from ..heap.roots import RootProvider
from ..heap.snapshot import HeapSnapshot
from ..interpreter import interrupts
from ..pytorch import allocator, guards, host_copies, moved, tensors, transfers
from ..pytorch.moved import Moved
from ..results.actions import Left, Resumed
from ..results.fixes import Wording
from ..system.spill_file import Extent
from ..tracking.origins import Origins
from . import placing
from .placing import NoRoom
from .progress import Meter

_UNCHANGED = "Everything stays where it was, and whole."


@dataclass
class _Return:
    """One storage on its way back."""

    storage: Any
    entry: Moved
    users: list[Any] = field(default_factory=list)  # of a host storage: the tensors that follow it


class Resumer:
    """All the new blocks are had and filled before the first tensor changes."""

    def __init__(
        self, roots: RootProvider, origins: Origins, wording: Wording, progress: Progress
    ) -> None:
        self._roots, self._origins = roots, origins
        self._wording, self._progress = wording, progress

    def resume(self, names: Sequence[str], dry_run: bool) -> Resumed:
        for name in names:
            targets.check_early(self._roots, name)
        entries = moved.entries()
        try:
            return self.resume_among(entries, names, dry_run)
        except NoRoom:
            has_both_kinds = 0 < len(moved.parked()) < len(entries)
            if names or not has_both_kinds:
                raise
        # What was offloaded may have been so because it does not fit beside the rest.
        return self.resume_among(moved.parked(), (), dry_run)

    def resume_among(
        self, entries: dict[int, Moved], names: Sequence[str] = (), dry_run: bool = False
    ) -> Resumed:
        if not entries:
            return Resumed(dry_run, 0)
        allocator.refuse_during_a_capture()
        try:
            returns, left = self._plan(entries, names)
            result = _forecast(returns, left)
            placing.check([(each.entry.card, each.entry.bytes) for each in returns])
            if dry_run:
                return result
            with interrupts.deferred() as interrupted:
                self._bring_back(returns, interrupted)
                result = replace(result, dry_run=False)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"resume has stopped. {_UNCHANGED}") from None
        except NoRoom as error:
            part = self._wording.mention("resume", "NAME")
            raise NoRoom(f"{error} {_UNCHANGED} {part} brings back a part.") from None
        if interrupted.is_set():
            raise InterruptedTooLate("resume had gone too far to stop, and is done.", result)
        return result

    def _plan(
        self, entries: dict[int, Moved], names: Sequence[str]
    ) -> tuple[list[_Return], list[Left]]:
        if not names and all(entry.copy is not None for entry in entries.values()):
            return list(_guarded(entries)), []
        with snapshots.take_moved(self._roots, entries, Clock(progress=self._progress)) as snapshot:
            if names:
                wanted = moved_holders.blocks_to_resume(snapshot, self._roots, names)
                entries = {handle: entries[handle] for handle in wanted}
            returns, exported = list(_guarded(entries)), 0
            for handle, entry in entries.items():
                nodes = _tensors_that_moved(snapshot, handle, entry)
                if any(obstacles.may_be_exported(snapshot, node) for node in nodes):
                    exported += entry.bytes
                elif nodes:
                    storage: Any = entry.storage()
                    entry.bytes = storage.nbytes()  # it may have been resized
                    returns.append(_Return(storage, entry, [*map(snapshot.object, nodes)]))
        left = [Left("offloaded tensors", exported, obstacles.EXPORTED)] if exported else []
        return returns, left

    def _bring_back(self, returns: list[_Return], interrupted: threading.Event) -> None:
        total = sum(each.entry.bytes for each in returns)
        meter = Meter("Resuming", total, self._progress, interrupted)
        with tensors.undisturbed():
            try:
                with placing.new_storages([(r.entry.card, r.entry.bytes) for r in returns]) as new:
                    gradients = _fill(returns, new, meter)
                    cells = self._commit(returns, new, gradients)
            except (RuntimeError, OSError, EOFError) as error:
                cause = first_line(error)
                raise GpumemError(f"Copying to the card failed: {cause} {_UNCHANGED}") from None
        self._origins.restore(cells)
        if not moved.parked():
            guards.allow_optimizers()

    def _commit(
        self, returns: list[_Return], new: list[Any], gradients: list[tuple[Any, Any]]
    ) -> dict[int, int | None]:
        """Returns the cells that the parked blocks are from, by their new addresses."""
        cells = {}
        for each, data in zip(returns, new, strict=True):
            if each.entry.is_parked:
                cells[data.data_ptr()] = each.entry.origin
            if each.entry.copy is not None:
                guards.put_data(each.storage, data)
            for tensor in each.users:
                host_copies.point_at(tensor, data)
            moved.remove(each.storage._cdata)
        for gradient, on_card in gradients:
            gradient.data = on_card
        return cells


def _guarded(entries: dict[int, Moved]) -> Iterator[_Return]:
    for entry in entries.values():
        if entry.copy is not None and (storage := entry.storage()) is not None:
            yield _Return(storage, entry)


def _tensors_that_moved(snapshot: HeapSnapshot, handle: int, entry: Moved) -> list[int]:
    """A view or an array that was taken on the CPU stays there, as it would after `.cuda()`."""
    if entry.copy is not None:
        return []
    users = [n for n in snapshot.graph.users.get(handle, ()) if n in snapshot.index.tensors]
    if users and not tensors.reader().dense_storage(snapshot.object(users[0])).resizable():
        users = [node for node in users if node not in snapshot.unseen.from_python]  # NumPy's own
    if entry.tensors is None:
        return users
    return [node for node in users if snapshot.object(node)._cdata in entry.tensors]


def _forecast(returns: list[_Return], left: list[Left]) -> Resumed:
    returning = {each.entry for each in returns}
    staying = [entry for entry in moved.entries().values() if entry not in returning]
    return Resumed(
        dry_run=True,
        bytes=sum(entry.bytes for entry in returning),
        left=tuple(left),
        _cards=tuple(sorted({entry.card for entry in returning})),
        _still_parked=sum(entry.bytes for entry in staying if entry.is_parked),
        _still_offloaded=sum(entry.bytes for entry in staying if not entry.is_parked),
    )


def _fill(returns: list[_Return], new: list[Any], meter: Meter) -> list[tuple[Any, Any]]:
    """Returns the gradients that were computed on the CPU meanwhile, each with its copy."""
    for each, data in zip(returns, new, strict=True):
        source = each.storage if each.entry.copy is None else each.entry.copy
        if isinstance(source, Extent):
            transfers.read(source.open(), data, meter.advance)
        else:
            transfers.copy(source, data, meter.advance)
    following = {id(tensor) for each in returns for tensor in each.users}
    gradients = []
    for each in returns:
        for gradient in map(tensors.reader().grad, each.users):
            if gradient is not None and not gradient.is_cuda and id(gradient) not in following:
                gradients.append((gradient, gradient.detach().to(f"cuda:{each.entry.card}")))
    transfers.synchronize({each.entry.card for each in returns})
    return gradients
