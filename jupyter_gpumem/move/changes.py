"""Turn a plan into changes to the user's objects, and make them in a safe order."""

import gc

from ..errors import GpumemError
from ..holders import obstacles, reach
from ..holders.members import Slot
from ..holders.plans import Plan
from ..holders.roots import HiddenReference
from ..holders.snapshot import HeapSnapshot
from ..holders.targets import Target
from ..pytorch import allocator, caches, detaching, guards, layouts, runtime, tensors
from ..pytorch.detaching import Detachment
from ..pytorch.moved import Moved
from ..results.actions import Left, Verb
from ..units import listed
from . import messages, parcels, placing
from .mover import Mover
from .parcels import Parcel
from .progress import Meter
from .returns import Return, bring_back
from .transaction import Transaction, give_threads_time

_MOST_COLLECTIONS = 4


class Changes:
    """The changes of one command. None of the user's objects changes before `carry_out`."""

    def __init__(self, mover: Mover, verb: Verb, names: list[str]) -> None:
        self._mover = mover
        self.verb = verb
        self.names = names
        self.hidden: list[HiddenReference] = []
        self.pinned_freed = 0
        self._variables_to_delete: list[str] = []
        self._slots_to_empty: list[Slot] = []
        self._detachments: list[Detachment] = []
        self._parcels: list[Parcel] = []
        self._clears_autocast = False
        self._clears_workspaces = False
        self._moves_weights = False
        self._is_in_reach_of_threads = False

    def add_targets(self, targets: list[Target]) -> None:
        """Only `free` changes the named references themselves."""
        if self.verb != "free":
            return
        for target in targets:
            if not target.can_be_freed:
                raise GpumemError(messages.cannot_be_removed(target.label, self._mover.wording))
            self._slots_to_empty += target.slots
            if target.is_variable:
                self._variables_to_delete.append(target.label)

    def add_hidden(self, references: list[HiddenReference]) -> None:
        candidates = [*self.hidden, *references]
        # `%debug` expects all of the references to a traceback, or none.
        if has_a_traceback(references):
            for reference in self._mover.roots.hidden_references():
                if reference.kind == "traceback" and reference.is_set:
                    candidates.append(reference)
        by_place = {}
        for reference in candidates:
            by_place[id(reference.mapping), reference.key] = reference
        self.hidden = list(by_place.values())

    def add_plan(self, snapshot: HeapSnapshot, plan: Plan) -> None:
        self.add_hidden([root.hidden for root in plan.hidden if root.hidden])
        self._clears_autocast = snapshot.autocast_may_cache
        self._clears_workspaces = self.verb == "clean" and not snapshot.why_workspaces_stay
        self._detachments = list(map(snapshot.detachment, plan.detached))
        moving = snapshot.graph.blocks_of(plan.moved)
        for address in moving:
            self._add_parcels(snapshot, plan, address)
        placing.check_ram(parcels.bytes_to_copy(self._parcels))
        self._moves_weights = any(map(snapshot.is_weight, plan.moved))
        self._is_in_reach_of_threads = bool(reach.threads_that_reach(self._mover.roots, moving))

    def _add_parcels(self, snapshot: HeapSnapshot, plan: Plan, address: int) -> None:
        users = snapshot.layouts(plan.moved.intersection(snapshot.graph.users[address]))
        for nodes, size in layouts.copy_groups(users, snapshot.blocks.sizes[address]):
            entry = Moved(snapshot.blocks.device_of[address], size, names=tuple(self.names))
            group = list(map(snapshot.object, nodes))
            self._parcels.append(Parcel.shown_by(group, entry, is_last_use=address in plan.freed))

    def copy_out(self, transaction: Transaction) -> None:
        """A write after the copy would be lost, so a thread that writes stops the move."""
        if not self._parcels:
            return
        meter = transaction.start_copying("Copying", parcels.bytes_to_copy(self._parcels))
        moving = []
        for parcel in self._parcels:
            moving += parcel.tensors
        with tensors.undisturbed():
            versions = tensors.versions_of(moving)
            if self._is_in_reach_of_threads:
                give_threads_time()
            parcels.copy_out(self._parcels, meter.advance)
            was_written = tensors.versions_of(moving) != versions
        may_be_training = self._moves_weights and transaction.has_seen_allocations()
        if was_written or may_be_training:
            raise GpumemError(messages.THREAD_AT_WORK)

    def carry_out(self) -> list[Left]:
        """Make the changes, and return what had to be left although the plan included it."""
        for reference in self.hidden:
            reference.drop()
        self._delete()
        # Autocast's copies would keep the weights alive, and would be on the wrong device.
        caches.clear(self._clears_autocast, self._clears_workspaces)
        left = self._detach()
        # Garbage is collected before the move, so that no finalizer finds a half-moved tensor.
        _collect_garbage()
        if self._parcels:
            self._move()
        allocator.empty_cache()
        if self.verb == "clean" and runtime.started():
            self.pinned_freed = caches.empty_host_cache()
        return left

    def _delete(self) -> None:
        for name in self._variables_to_delete:
            self._mover.roots.namespace.pop(name, None)
        # A slot refers to its container, so each slot is dropped as soon as it has been used.
        while self._slots_to_empty:
            self._slots_to_empty.pop().empty()

    def _detach(self) -> list[Left]:
        if not self._detachments:
            return []
        with tensors.undisturbed():
            self._detachments = detaching.detach_all(self._detachments)
        if not self._detachments:
            return []
        # The remaining views may have been saved by a graph that is garbage by now.
        _collect_garbage()
        with tensors.undisturbed():
            stuck = detaching.detach_all(self._detachments)
            if not stuck:
                return []
            return [self._leave(stuck)]

    def _leave(self, stuck: list[Detachment]) -> Left:
        """A view that could not be detached cannot move either, and nor can its parcel."""
        stuck_ids = set()
        stuck_bytes = 0
        for detachment in stuck:
            stuck_ids.add(id(detachment.tensor))
            stuck_bytes += tensors.reader().visible_bytes(detachment.tensor)
        self._parcels = [
            parcel for parcel in self._parcels if stuck_ids.isdisjoint(map(id, parcel.tensors))
        ]
        return Left(listed(self.names), stuck_bytes, obstacles.BOUND_VIEW)

    def _move(self) -> None:
        with tensors.undisturbed():
            if self.verb == "compact":
                self._park_and_bring_back()
                return
            for parcel in self._parcels:
                parcel.leave_on_the_cpu()

    def _park_and_bring_back(self) -> None:
        """The old segments are released first, or the new blocks would be cut from them."""
        wording = self._mover.wording
        guard_error = messages.guard_error(wording)
        returns = []
        total = 0
        for parcel in self._parcels:
            parcel.guard(guard_error)
            parcel.leave_parked()
            returns.append(Return(parcel.storage, parcel.entry, parcel.tensors))
            total += parcel.entry.bytes
        allocator.empty_cache()
        try:
            bring_back(returns, Meter("Copying back", total, self._mover.progress))
        except (GpumemError, RuntimeError) as error:
            guards.stop_optimizers(guard_error)
            raise GpumemError(messages.parked_by_compact(self.names, error, wording)) from None


def has_a_traceback(references: list[HiddenReference]) -> bool:
    return any(reference.kind == "traceback" for reference in references)


def _collect_garbage() -> None:
    """If an autograd graph keeps a cycle, only the pass after the graph's own frees that cycle."""
    for _ in range(_MOST_COLLECTIONS):
        before = allocator.counters()
        collected = gc.collect()
        if not collected or allocator.counters() == before:
            return
