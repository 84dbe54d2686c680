"""A plan in terms of the user's objects, and the order in which they are changed."""

import gc

from ..errors import GpumemError, first_line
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
from . import parcels, placing
from .mover import THREAD_AT_WORK, Mover, give_threads_time
from .parcels import Parcel
from .progress import Meter
from .returns import Return, bring_back
from .transaction import Transaction

_MOST_COLLECTIONS = 4


class Changes:
    """Nothing of the user's is changed before `carry_out`."""

    def __init__(self, mover: Mover, verb: Verb, names: list[str]) -> None:
        self._mover, self._roots = mover, mover.roots
        self.verb, self.names = verb, names
        self.hidden: list[HiddenReference] = []
        self.pinned_freed = 0
        self._variables: list[str] = []  # these two are what `free` drops
        self._slots: list[Slot] = []
        self._clears_autocast = self._clears_workspaces = False
        self._detachments: list[Detachment] = []
        self._parcels: list[Parcel] = []
        self._has_weights = self._is_in_reach_of_threads = False

    def add_targets(self, targets: list[Target]) -> None:
        for target in targets if self.verb == "free" else ():
            if not target.can_be_freed:
                raise GpumemError(
                    f"{target.label} cannot be taken out of the tuple or other object that has it. "
                    "Free that instead, or offload this. Nothing was changed."
                )
            self._slots += target.slots
            if target.is_variable:
                self._variables.append(target.label)

    def add_hidden(self, references: list[HiddenReference]) -> None:
        if any(each.kind == "traceback" for each in references):  # `%debug` expects all or none
            everyone = self._roots.hidden_references()
            references += [each for each in everyone if each.kind == "traceback" and each.is_set]
        unique = {(id(each.mapping), each.key): each for each in (*self.hidden, *references)}
        self.hidden = list(unique.values())

    def add_plan(self, snapshot: HeapSnapshot, plan: Plan) -> None:
        self.add_hidden([root.hidden for root in plan.hidden if root.hidden])
        self._clears_autocast = snapshot.autocast_may_cache
        self._clears_workspaces = self.verb == "clean" and not snapshot.why_workspaces_stay
        self._detachments = [snapshot.detachment(node) for node in plan.detached]
        moving = snapshot.graph.blocks_of(plan.moved)
        for address in moving:
            self._add_parcels(snapshot, plan, address)
        placing.check_ram(parcels.bytes_to_copy(self._parcels))
        self._has_weights = any(map(snapshot.is_weight, plan.moved))
        self._is_in_reach_of_threads = bool(reach.threads_that_reach(self._roots, moving))

    def _add_parcels(self, snapshot: HeapSnapshot, plan: Plan, address: int) -> None:
        users = snapshot.layouts(plan.moved.intersection(snapshot.graph.users[address]))
        for group, size in layouts.copy_groups(users, snapshot.blocks.sizes[address]):
            entry = Moved(snapshot.blocks.device_of[address], size, names=tuple(self.names))
            members = [snapshot.object(node) for node in group]
            self._parcels.append(Parcel.shown_by(members, entry, address in plan.freed))

    def copy_out(self, transaction: Transaction) -> None:
        """A write after the copy would be lost, so a thread that writes stops the move."""
        if not self._parcels:
            return
        meter = transaction.start_copying("Copying", parcels.bytes_to_copy(self._parcels))
        moving = [tensor for parcel in self._parcels for tensor in parcel.tensors]
        with tensors.undisturbed():
            versions = tensors.versions_of(moving)
            if self._is_in_reach_of_threads:
                give_threads_time()
            parcels.copy_out(self._parcels, meter.advance)
            was_written = tensors.versions_of(moving) != versions
        if was_written or (self._has_weights and transaction.has_seen_allocations()):
            raise GpumemError(THREAD_AT_WORK)

    def carry_out(self) -> list[Left]:
        """Returns what had to be left against the plan."""
        for reference in self.hidden:
            reference.drop()
        self._free()
        # Autocast's copies would keep the weights, and be on the wrong device.
        caches.clear(self._clears_autocast, self._clears_workspaces)
        left = self._detach()
        _collect()  # It comes now, since finalizers must not find a tensor half way.
        if self._parcels:
            self._move()
        allocator.empty_cache()
        if self.verb == "clean" and runtime.started():
            self.pinned_freed = caches.empty_host_cache()
        return left

    def _free(self) -> None:
        for name in self._variables:
            self._roots.namespace.pop(name, None)
        while self._slots:
            self._slots.pop().empty()

    def _detach(self) -> list[Left]:
        if not self._detachments:
            return []
        with tensors.undisturbed():
            self._detachments = detaching.detach_all(self._detachments)
        if self._detachments:  # the graph that has saved these may be garbage
            _collect()
        with tensors.undisturbed():
            stuck = [each.tensor for each in detaching.detach_all(self._detachments)]
            if not stuck:
                return []
            ids = set(map(id, stuck))
            self._parcels = [p for p in self._parcels if ids.isdisjoint(map(id, p.tensors))]
            shown = sum(tensors.reader().visible_bytes(tensor) for tensor in stuck)
        return [Left(listed(self.names), shown, obstacles.BOUND_VIEW)]

    def _move(self) -> None:
        with tensors.undisturbed():
            if self.verb == "compact":
                self._make_a_round_trip()
                return
            for parcel in self._parcels:
                parcel.leave_on_the_cpu()

    def _make_a_round_trip(self) -> None:
        """The old segments must go back first, or the new blocks would be cut from them."""
        returns = []
        for parcel in self._parcels:
            parcel.guard(self._mover.guard_message)
            parcel.leave_parked()
            returns.append(Return(parcel.storage, parcel.entry, parcel.tensors))
        allocator.empty_cache()
        total = sum(back.entry.bytes for back in returns)
        try:
            bring_back(returns, Meter("Copying back", total, self._mover.progress))
        except (GpumemError, RuntimeError) as error:
            guards.stop_optimizers(self._mover.guard_message)
            raise GpumemError(
                f"{listed(self.names)} could not return to the GPU. {first_line(error)} The values "
                f"are safe, and are parked until {self._mover.wording.mention('resume')}."
            ) from None


def _collect() -> None:
    """A cycle that an autograd graph keeps is freed only by the pass after the graph's own."""
    for _ in range(_MOST_COLLECTIONS):
        before = allocator.counters()
        if not gc.collect() or allocator.counters() == before:
            return
