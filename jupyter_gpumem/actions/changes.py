"""A plan in terms of the user's objects, and the order in which they are changed."""

import gc
from typing import Any

from ..errors import GpumemError, first_line
from ..heap import obstacles
from ..heap.members import Slot
from ..heap.plans import Plan
from ..heap.roots import HiddenReference, RootProvider
from ..heap.snapshot import HeapSnapshot
from ..heap.targets import Target
from ..interpreter.objects import is_a
from ..pytorch import allocator, caches, detaching, layouts, moved, runtime, tensors
from ..pytorch.allocator import Counters
from ..pytorch.detaching import Detachment
from ..pytorch.host_copies import HostCopy
from ..pytorch.moved import Moved
from ..results.actions import Left, Verb
from ..units import counted, listed

_MOST_COLLECTIONS = 4


class Changes:
    """Nothing of the user's is changed before `commit`."""

    def __init__(self, roots: RootProvider, verb: Verb, names: list[str]) -> None:
        self._roots = roots
        self.verb, self.names = verb, names
        self.hidden: list[HiddenReference] = []
        self.host_bytes = self.pinned_freed = 0
        self._variables: list[str] = []  # these two are what `free` drops
        self._slots: list[Slot] = []
        self._clears_autocast = self._clears_workspaces = False
        self._detachments: list[Detachment] = []
        self._groups: list[list[Any]] = []  # tensors that will share one storage
        self._copies: list[HostCopy] = []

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
        for address in snapshot.graph.blocks_of(plan.moved):
            users = snapshot.layouts(plan.moved.intersection(snapshot.graph.users[address]))
            for group, size in layouts.copy_groups(users, snapshot.blocks.sizes[address]):
                self._groups.append([snapshot.object(node) for node in group])
                self.host_bytes += size

    def copy_to_host(self) -> None:
        if not self._groups:
            return
        try:
            with tensors.undisturbed():
                for device in {group[0].device for group in self._groups}:
                    runtime.loaded().cuda.synchronize(device)  # other streams may still be writing
                self._copies = [HostCopy(group) for group in self._groups]
        except (RuntimeError, MemoryError) as error:
            cause = first_line(error)
            raise GpumemError(f"Copying to the host failed, and nothing changed: {cause}") from None
        self._groups = []

    def refuse_if_in_use(self, before: list[Counters]) -> None:
        """We allocate nothing on the card up to here. If something has, a step may be under way."""
        moving = [tensor for copy in self._copies for tensor in copy.members]
        has_weights = any(is_a(tensor, tensors.reader().parameter_type) for tensor in moving)
        allocations = allocator.total(allocator.counters()).allocations
        if has_weights and allocations != allocator.total(before).allocations:
            raise GpumemError(
                "Another thread is at work on the GPU, and may be using these weights. Stop it "
                "first. Nothing was changed."
            )

    def commit(self) -> list[Left]:
        """Returns what had to be left against the plan."""
        for reference in self.hidden:
            reference.drop()
        self._free()
        self._clear_caches()
        left = self._detach()
        _collect()  # now, since finalizers must not find a tensor half way
        try:
            for copy in self._copies:
                with tensors.undisturbed():
                    copy.move_to_host()
                    if self.verb == "offload":
                        self._note_offload(copy)
            allocator.empty_cache()
            if self.verb == "clean" and runtime.started():
                self.pinned_freed = caches.empty_host_cache()
        finally:
            if self.verb == "compact":
                self._return_to_the_card()
        return left

    def _note_offload(self, copy: HostCopy) -> None:
        handles = frozenset(tensor._cdata for tensor in copy.members)
        entry = Moved(copy.device.index, copy.bytes, "offload", None, handles, tuple(self.names))
        moved.add(copy.members[0].untyped_storage(), entry)

    def _free(self) -> None:
        for name in self._variables:
            self._roots.namespace.pop(name, None)
        while self._slots:
            self._slots.pop().empty()

    def _clear_caches(self) -> None:
        if self._clears_autocast:  # its copies would keep the weights, and be on the wrong device
            caches.clear_autocast()
        if self._clears_workspaces and not caches.another_thread_may_compute():
            caches.clear_workspaces()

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
            ids = {id(tensor) for tensor in stuck}
            self._copies = [c for c in self._copies if not any(id(t) in ids for t in c.members)]
            shown = sum(tensors.reader().visible_bytes(tensor) for tensor in stuck)
        return [Left(listed(self.names), shown, obstacles.BOUND_VIEW)]

    def _return_to_the_card(self) -> None:
        """Largest first, so that small blocks fill the gaps."""
        stranded = 0
        for copy in sorted(self._copies, key=lambda each: -each.bytes):
            with tensors.undisturbed():
                try:
                    copy.move_to_card()
                except RuntimeError:
                    stranded += len(copy.members)
        if stranded:
            raise GpumemError(
                f"Something else took the card's room meanwhile: {counted(stranded, 'tensor')} "
                f"of {listed(self.names)} could not return. The values are safe, on the CPU."
            )


def _collect() -> None:
    """A cycle that an autograd graph keeps is freed only by the pass after the graph's own."""
    for _ in range(_MOST_COLLECTIONS):
        before = allocator.counters()
        if not gc.collect() or allocator.counters() == before:
            return
