"""Choose the gentlest step that frees a holder's memory."""

import types
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from ..errors import GpumemError
from ..interpreter.objects import is_a
from ..machine import host_memory
from ..results.fixes import CLEAN, Command, Fix, Wording
from ..results.holders import GRAPH, Reason
from ..units import MIB
from . import messages, targets
from .obstacles import TIED
from .plans import Plan, Planner
from .removals import MEMOIZED, Removals, is_metric, removals_for, resets_for
from .roots import Root, Source
from .snapshot import HeapSnapshot
from .summary import HolderSummary
from .targets import Target

RELEASE = Fix((Command("release", ("--keep",)),))

_CODE = (types.FunctionType, type, MEMOIZED)
_PAUSED = (types.FrameType, types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)
_MOST_NAMES_TO_TRIM = 8
_NEGLIGIBLE = 0.02  # A fix may leave this fraction of a holder's bytes.
_WORTH_A_RELEASE = 64 * MIB


class Offer(NamedTuple):
    """A fix with its advice, or advice alone where no code would work."""

    fix: Fix | None
    advice: str
    frees: int | None = None

    def code(self, wording: Wording) -> str | None:
        if self.fix is None:
            return None
        return wording.code(self.fix)


class _Option(NamedTuple):
    fix: Fix
    plan: Plan
    advice: str

    @property
    def full_advice(self) -> str:
        """The advice, followed by the hidden references that the fix drops."""
        hidden = self.plan.hidden
        if not hidden:
            return self.advice
        labels = sorted({root.label for root in hidden})
        ends_debug = any(root.is_traceback for root in hidden)
        return f"{self.advice} {messages.drops(labels, ends_debug)}"


class Fixer:
    """Tries the options from the gentlest on, and offers the first that frees nearly all.

    No fix moves or frees a `protected` block.
    """

    def __init__(
        self, snapshot: HeapSnapshot, wording: Wording, protected: Collection[int] = ()
    ) -> None:
        self._snapshot = snapshot
        self._graph = snapshot.graph
        self._wording = wording
        self._protected = protected
        self._planner = Planner(snapshot)

    def offer(self, holder: HolderSummary, sharers: list[Root]) -> Offer:
        goal = holder.dispensable
        tried = []
        for option in self._options(holder, sharers):
            if self._covers(option.plan.freed, goal):
                frees = None
                if option.plan.is_certain:
                    frees = self._planner.net_bytes(option.plan)
                return Offer(option.fix, option.full_advice, frees)
            tried.append(option)

        # No option is sure to work, but one may if the references that Python cannot see go too.
        for option in tried:
            if self._covers(self._planner.freed_if_nothing_unseen(option.plan), goal):
                advice = option.full_advice
                if self._snapshot.complete:
                    advice += f" {messages.MAY_BE_HELD_UNSEEN}"
                return Offer(option.fix, advice)
        return Offer(None, self._advice_without_a_fix(holder, sharers))

    def _advice_without_a_fix(self, holder: HolderSummary, sharers: list[Root]) -> str:
        root = holder.root
        if root.is_nameable and self._snapshot.cuda_graph_blocks & holder.dispensable:
            return messages.read_by_a_cuda_graph(root.label, self._wording)
        advice = _how_to_make_them_let_go([root, *sharers])
        if holder.bytes >= _WORTH_A_RELEASE:
            advice += f" {messages.or_release(self._wording)}"
        return advice

    def _covers(self, freed: set[int], goal: set[int]) -> bool:
        """Whether all of the goal is freed, apart from a negligible rest."""
        left = self._snapshot.blocks.bytes_of(goal - freed)
        if not left:
            return True
        whole = self._snapshot.blocks.bytes_of(goal)
        return left <= whole * _NEGLIGIBLE or left <= min(MIB, whole / 4)

    def _options(self, holder: HolderSummary, sharers: list[Root]) -> Iterator[_Option]:
        root = holder.root
        if root.source in (Source.HIDDEN, Source.GARBAGE):
            yield _Option(Fix((CLEAN,)), self._planner.plan("clean", []), messages.CLEAN)
            return
        others = self._as_targets(sharers)
        if root.is_nameable:
            yield from filter(self._is_harmless, self._options_for_a_variable(holder, others))
        elif root.source is Source.LIBRARY:
            removals = removals_for(self._snapshot, holder)
            yield from filter(self._is_harmless, self._statements(removals, others))

    def _as_targets(self, roots: list[Root]) -> list[Target]:
        return [targets.of_variable(self._snapshot, root) for root in roots if root.is_nameable]

    def _options_for_a_variable(
        self, holder: HolderSummary, others: list[Target]
    ) -> Iterator[_Option]:
        """Yield the options, gentlest first. `others` are the variables that share the memory."""
        snapshot = self._snapshot
        goal = holder.dispensable
        # A cache, a hook, a metric or a paused function breaks if its tensors change device.
        is_in_code = False
        is_paused = False
        for paths in holder.paths_to_parts.values():
            for path in paths:
                is_in_code |= is_a(snapshot.object(path.node), *_CODE)
                is_in_code |= is_metric(snapshot.object(path.node))
                is_paused |= is_a(snapshot.object(path.node), *_PAUSED)
        whole = [targets.of_variable(snapshot, holder.root)]
        narrow = self._narrow_targets(holder)

        yield from self._statements(resets_for(snapshot, holder), [])
        if not is_paused:
            if GRAPH in holder.roles:
                yield self._command("detach", whole, others, goal)
            if holder.small_views and sum(holder.small_views.values()) < self._spare_ram:
                yield self._command("compact", whole, others, goal)
        if is_in_code:
            yield from self._statements(removals_for(snapshot, holder), others)
        for own in (narrow, whole):
            if not own:
                continue
            if not is_in_code and not is_paused and holder.bytes < self._spare_ram:
                offload = self._command("offload", own, others, goal)
                if snapshot.blocks.bytes_of(offload.plan.freed) < self._spare_ram:
                    yield offload
            if all(target.can_be_freed for target in own):
                yield self._command("free", own, others, goal)
        if not is_in_code:
            yield from self._statements(removals_for(snapshot, holder), others)

    def _narrow_targets(self, holder: HolderSummary) -> list[Target]:
        paths = holder.narrow_paths(self._protected)
        try:
            return [targets.resolve(self._snapshot, [holder.root.label], path) for path in paths]
        except GpumemError:  # One of the paths has a name that cannot be typed.
            return []

    @cached_property
    def _spare_ram(self) -> float:
        return host_memory.available().bytes / 2

    def _is_harmless(self, option: _Option) -> bool:
        """Whether the option leaves the protected blocks alone, and those that CUDA graphs read."""
        in_use = self._snapshot.cuda_graph_blocks.union(self._protected)
        if not in_use:
            return True
        # Detaching frees only what autograd has saved, and a replay does not read that.
        if option.fix.commands[0].verb == "detach":
            return True
        moved = self._graph.blocks_of(option.plan.moved)
        return in_use.isdisjoint(moved | self._planner.freed_if_nothing_unseen(option.plan))

    def _command(
        self, verb: str, own: list[Target], others: list[Target], goal: set[int]
    ) -> _Option:
        chosen, plan = self._fewest_targets(verb, own, others, goal)
        if verb == "detach":
            advice = messages.DETACH
        elif verb == "compact":
            advice = messages.COMPACT
        elif verb == "free":
            advice = self._advice_for_free(chosen)
        else:
            advice = self._advice_for_offload(own + others, goal)
        return _Option(Fix((Command(verb, _labels(chosen)),)), plan, advice)

    def _fewest_targets(
        self, verb: str, own: list[Target], others: list[Target], goal: set[int]
    ) -> tuple[list[Target], Plan]:
        """Choose the holder's own targets, and as few of the other variables as are enough."""
        chosen = own + others
        while True:
            plan = self._planner.plan(verb, chosen)
            partners = self._missing_partners(verb, chosen, plan)
            if not partners:
                break
            chosen = chosen + partners
        if len(others) > _MOST_NAMES_TO_TRIM or not self._covers(plan.freed, goal):
            return chosen, plan

        for other in others:
            fewer = [target for target in chosen if target is not other]
            smaller_plan = self._planner.plan(verb, fewer)
            if self._missing_partners(verb, fewer, smaller_plan):
                continue
            if self._covers(smaller_plan.freed, goal):
                chosen, plan = fewer, smaller_plan
        return chosen, plan

    def _missing_partners(self, verb: str, chosen: list[Target], plan: Plan) -> list[Target]:
        """Return the other variables that an offload must name too.

        These are the variables that share elements with a chosen tensor, and the models and
        optimizers of the weights that move. The next training step would fail without the latter.
        """
        if verb != "offload":
            return []
        graph = self._graph
        snapshot = self._snapshot
        tied = [node for node, reason in plan.left.items() if reason == TIED]
        partners = set(graph.roots_holding(graph.blocks_of(tied)))
        above_weights = snapshot.above_in_python(plan.moved & snapshot.weights)
        optimizers = above_weights & snapshot.optimizers
        for node in optimizers | (above_weights & snapshot.modules):
            for parent in graph.roots.keys() & graph.parents[node]:
                partners.add(graph.roots[parent])
        if optimizers:
            # An optimizer inside another object, such as a trainer, is named through that object.
            for node in optimizers - snapshot.below_in_python(targets.nodes_of(chosen)):
                owners = [root for root in graph.roots_above([node]) if root.is_nameable]
                if owners:
                    partners.add(min(owners, key=lambda root: root.label))
        partners -= {target.root for target in chosen}
        return self._as_targets(sorted(partners, key=lambda root: root.label))

    def _advice_for_free(self, chosen: list[Target]) -> str:
        return messages.deletes(_labels(chosen), targets.other_values(self._snapshot, chosen))

    def _advice_for_offload(self, chosen: list[Target], goal: set[int]) -> str:
        """Also mention `free`, if it would work instead."""
        if not all(target.can_be_freed for target in chosen):
            return messages.OFFLOAD
        if not self._covers(self._planner.plan("free", chosen).freed, goal):
            return messages.OFFLOAD
        other_values = targets.other_values(self._snapshot, chosen)
        alternative = messages.or_free(_labels(chosen), other_values, self._wording)
        return f"{messages.OFFLOAD} {alternative}"

    def _statements(self, removals: Removals, others: list[Target]) -> Iterator[_Option]:
        """Offer the statements alone, and then together with a `free` of the other variables."""
        if not removals.statements:
            return
        statements = tuple(removals.statements)
        advice = messages.discards(removals.places)
        yield _Option(Fix((CLEAN,), statements), self._planner.after_cuts(removals.cuts), advice)
        if others:
            fix = Fix((Command("free", _labels(others)), CLEAN), statements)
            plan = self._planner.after_cuts(removals.cuts | self._planner.cuts_of(others))
            yield _Option(fix, plan, f"{advice} {self._advice_for_free(others)}")


def offer_for_unexplained(snapshot: HeapSnapshot, reason: Reason, size: int) -> Offer:
    """Choose the step for memory that no Python object was seen to hold."""
    if reason == "not_searched":
        return Offer(Fix((Command("why"),)), "")
    if reason == "autocast":
        return Offer(Fix((CLEAN,)), messages.AUTOCAST_REFILLS)
    if reason == "cublas" and snapshot.why_workspaces_stay:
        return Offer(None, messages.workspaces_stay(snapshot.why_workspaces_stay))
    if reason == "cublas":
        return Offer(Fix((CLEAN,)), messages.WORKSPACES_RETURN)
    if size < _WORTH_A_RELEASE:
        return Offer(None, messages.TOO_LITTLE_FOR_A_RELEASE)
    return Offer(RELEASE, messages.ONLY_A_RELEASE)


def _how_to_make_them_let_go(roots: list[Root]) -> str:
    for root in roots:
        if root.source is Source.THREAD:
            return messages.held_by_a_thread(root.label)
        if root.source is Source.LIBRARY:
            return messages.held_by_a_library(root.module)
        if root.source is Source.NATIVE:
            return messages.HELD_BY_C_CODE
    return messages.DROP_EVERY_REFERENCE


def _labels(chosen: list[Target]) -> tuple[str, ...]:
    return tuple(target.label for target in chosen)
