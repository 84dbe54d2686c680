"""Choose the smallest step that frees a holder's memory."""

import types
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

from ..errors import GpumemError
from ..interpreter.objects import is_a
from ..machine import host_memory
from ..results.fixes import CLEAN, Command, Fix, Wording
from ..results.holders import GRAPH
from ..units import MIB, listed
from . import advice, targets
from .obstacles import TIED
from .plans import Plan, Planner
from .removals import MEMOIZED, Removals, is_metric, removals_for, resets_for
from .roots import Root, Source
from .snapshot import HeapSnapshot
from .summary import HolderSummary
from .targets import Target

_CODE = (types.FunctionType, type, MEMOIZED)
_PAUSED = (types.FrameType, types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)
_MOST_NAMES_TO_TRIM = 8
_NEGLIGIBLE = 0.02  # the share of a holder that a fix may leave


class Offer(NamedTuple):
    """A fix, or advice in words alone where no code would do."""

    fix: Fix | None
    frees: int | None
    advice: str


class _Option(NamedTuple):
    fix: Fix
    plan: Plan
    advice: str


class Fixer:
    """Tries the options from the gentlest, and offers the first that frees nearly all."""

    def __init__(
        self, snapshot: HeapSnapshot, wording: Wording, protected: Collection[int] = ()
    ) -> None:
        self._snapshot, self._graph, self._wording = snapshot, snapshot.graph, wording
        self._protected = protected  # blocks that no fix may move or free
        self._planner = Planner(snapshot)

    def offer(self, holder: HolderSummary, sharers: list[Root]) -> Offer:
        goal, tried = holder.dispensable, []
        for option in self._options(holder, sharers, goal):
            if self._covers(option.plan.freed, goal):
                frees = self._planner.net_bytes(option.plan) if option.plan.is_certain else None
                return Offer(option.fix, frees, option.advice + advice.side_effects(option.plan))
            tried.append(option)
        for option in tried:
            if self._covers(self._planner.freed_if_nothing_unseen(option.plan), goal):
                words = option.advice + advice.side_effects(option.plan)
                if self._snapshot.complete:
                    words += " Something that Python cannot see may hold this memory too."
                return Offer(option.fix, None, words)
        root = holder.root
        if root.is_nameable and not self._snapshot.cuda_graph_blocks.isdisjoint(goal):
            return Offer(None, None, advice.for_a_graphs_input(root, self._wording))
        return Offer(
            None, None, advice.without_a_fix([root, *sharers], holder.bytes, self._wording)
        )

    def _covers(self, freed: set[int], goal: set[int]) -> bool:
        left = self._snapshot.blocks.bytes_of(goal - freed)
        if not left:
            return True
        whole = self._snapshot.blocks.bytes_of(goal)
        return left <= whole * _NEGLIGIBLE or left <= min(MIB, whole / 4)

    def _options(
        self, holder: HolderSummary, sharers: list[Root], goal: set[int]
    ) -> Iterator[_Option]:
        root = holder.root
        if root.source in (Source.HIDDEN, Source.GARBAGE):
            plan = self._planner.plan("clean", [])
            yield _Option(Fix((CLEAN,)), plan, "None of your variables holds this.")
            return
        others = [targets.of_variable(self._snapshot, each) for each in sharers if each.is_nameable]
        if root.is_nameable:
            options = self._options_for_a_variable(holder, others, goal)
        elif root.source is Source.LIBRARY:
            options = self._statements(removals_for(self._snapshot, holder), others)
        else:
            return
        yield from filter(self._is_harmless, options)

    def _options_for_a_variable(
        self, holder: HolderSummary, others: list[Target], goal: set[int]
    ) -> Iterator[_Option]:
        snapshot = self._snapshot
        paths = [path for each in holder.paths_to_parts.values() for path in each]
        on_the_way = [snapshot.object(path.node) for path in paths]
        # A cache, a hook, a metric or a paused function breaks with tensors on the wrong device.
        is_in_code = any(is_a(value, *_CODE) or is_metric(value) for value in on_the_way)
        is_paused = any(is_a(value, *_PAUSED) for value in on_the_way)
        whole = [targets.of_variable(snapshot, holder.root)]
        narrow = self._narrow_targets(holder)
        choices = [narrow, whole] if narrow else [whole]
        yield from self._statements(resets_for(snapshot, holder), [])
        if GRAPH in holder.roles and not is_paused:
            yield self._command("detach", whole, others, goal)
        viewed = sum(holder.small_views.values())
        if holder.small_views and not is_paused and viewed < self._spare_ram:
            yield self._command("compact", whole, others, goal)
        if is_in_code:
            yield from self._statements(removals_for(snapshot, holder), others)
        for own in choices:
            if not is_in_code and not is_paused and holder.bytes < self._spare_ram:
                option = self._command("offload", own, others, goal)
                if snapshot.blocks.bytes_of(option.plan.freed) < self._spare_ram:
                    yield option
            if all(target.can_be_freed for target in own):
                yield self._command("free", own, others, goal)
        if not is_in_code:
            yield from self._statements(removals_for(snapshot, holder), others)

    def _narrow_targets(self, holder: HolderSummary) -> list[Target]:
        paths = holder.narrow_paths(self._protected)
        try:
            return [targets.resolve(self._snapshot, [holder.root.label], path) for path in paths]
        except GpumemError:  # a name in one of them cannot be typed
            return []

    @cached_property
    def _spare_ram(self) -> float:
        return host_memory.available().bytes / 2

    def _is_harmless(self, option: _Option) -> bool:
        """Detaching frees only what autograd has saved, which is no input of a replay."""
        in_use = self._snapshot.cuda_graph_blocks.union(self._protected)
        if not in_use or option.fix.commands[0].verb == "detach":
            return True
        moved = self._graph.blocks_of(option.plan.moved)
        return in_use.isdisjoint(moved | self._planner.freed_if_nothing_unseen(option.plan))

    def _command(
        self, verb: str, own: list[Target], others: list[Target], goal: set[int]
    ) -> _Option:
        chosen, plan = self._fewest(verb, own, others, goal)
        if verb == "offload":
            words = advice.OFFLOAD + self._if_done(own, others, goal)
        elif verb == "free":
            words = advice.for_free(self._snapshot, chosen)
        else:
            words = advice.DETACH if verb == "detach" else advice.COMPACT
        return _Option(Fix((Command(verb, tuple(each.label for each in chosen)),)), plan, words)

    def _fewest(
        self, verb: str, own: list[Target], others: list[Target], goal: set[int]
    ) -> tuple[list[Target], Plan]:
        """The holder's own targets, and as few of the variables that share it as will do."""
        chosen = own + others
        plan = self._planner.plan(verb, chosen)
        while verb == "offload" and (partners := self._partners(chosen, plan)):
            chosen = chosen + partners
            plan = self._planner.plan(verb, chosen)
        if len(others) <= _MOST_NAMES_TO_TRIM and self._covers(plan.freed, goal):
            for other in others:
                fewer = [each for each in chosen if each is not other]
                smaller = self._planner.plan(verb, fewer)
                is_whole = verb != "offload" or not self._partners(fewer, smaller)
                if is_whole and self._covers(smaller.freed, goal):
                    chosen, plan = fewer, smaller
        return chosen, plan

    def _if_done(self, own: list[Target], others: list[Target], goal: set[int]) -> str:
        """The `free` that would do instead of an offload, if there is one."""
        chosen = own + others
        if not all(each.can_be_freed for each in chosen):
            return ""
        if not self._covers(self._planner.plan("free", chosen).freed, goal):
            return ""
        free = self._wording.mention("free", *(each.label for each in chosen))
        return f" If you are done with them: {free}{advice.what_goes_too(self._snapshot, chosen)}."

    def _partners(self, chosen: list[Target], plan: Plan) -> list[Target]:
        """Other variables that an offload must name: one for each model or optimizer of the weights
        that move, or the next step would fail, and those that are tied to a tensor."""
        snapshot = self._snapshot
        named = snapshot.below_in_python(targets.nodes_of(chosen))
        tied = [node for node, reason in plan.left.items() if reason == TIED]
        partners = set(self._graph.roots_holding(self._graph.blocks_of(tied)))
        for node in snapshot.above_in_python(filter(snapshot.is_weight, plan.moved)) - plan.moved:
            if snapshot.is_module(node) or snapshot.is_optimizer(node):
                parents = self._graph.parents[node]
                partners.update(self._graph.roots[n] for n in parents if n in self._graph.roots)
            if snapshot.is_optimizer(node) and node not in named:
                owners = [root for root in self._graph.roots_above([node]) if root.is_nameable]
                partners.update(sorted(owners, key=lambda root: root.label)[:1])
        partners -= {each.root for each in chosen}
        found = sorted((root for root in partners if root.is_nameable), key=lambda r: r.label)
        return [targets.of_variable(snapshot, root) for root in found]

    def _statements(self, found: Removals, others: list[Target]) -> Iterator[_Option]:
        if not found.statements:
            return
        statements = tuple(found.statements)
        words = f"Loses what is kept in {listed(found.places)}."
        yield _Option(Fix((CLEAN,), statements), self._planner.after_cuts(found.cuts), words)
        if others:
            names = tuple(each.label for each in others)
            plan = self._planner.after_cuts(found.cuts | self._planner.cuts_of(others))
            words += f" {advice.for_free(self._snapshot, others)}"
            yield _Option(Fix((Command("free", names), CLEAN), statements), plan, words)
