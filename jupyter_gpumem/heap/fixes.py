"""Choose the smallest step that frees a holder's memory."""

import types
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ..interpreter.objects import is_a
from ..results.fixes import Command, Fix, Wording
from ..results.holders import GRAPH, MODEL_ROLES
from ..system import host_memory
from ..units import MIB, listed
from .obstacles import TIED
from .plans import Plan, Planner
from .removals import MEMOIZED, removals_for
from .roots import Root, Source
from .snapshot import HeapSnapshot
from .summary import HolderSummary

_CLEAN = Command("clean")
_CODE = (types.FunctionType, type, MEMOIZED)
_PAUSED = (types.FrameType, types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)
_MOST_NAMES_TO_TRIM = 8
_NEGLIGIBLE = 0.02  # the share of a holder that a fix may leave
_MOSTLY_A_MODEL = 0.75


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

    def __init__(self, snapshot: HeapSnapshot, wording: Wording) -> None:
        self._snapshot, self._graph, self._wording = snapshot, snapshot.graph, wording
        self._planner = Planner(snapshot)

    def offer(self, holder: HolderSummary, sharers: list[Root]) -> Offer:
        target = _target(holder)
        tried = []
        for option in self._options(holder, sharers, target):
            if self._covers(option.plan.freed, target):
                frees = self._planner.net_bytes(option.plan) if option.plan.is_certain else None
                return Offer(option.fix, frees, option.advice + _side_effects(option.plan))
            tried.append(option)
        for option in tried:
            if self._covers(self._planner.freed_if_nothing_unseen(option.plan), target):
                advice = option.advice + _side_effects(option.plan)
                if self._snapshot.complete:
                    advice += " Something that Python cannot see may hold this memory too."
                return Offer(option.fix, None, advice)
        return Offer(None, None, self._in_words(holder.root, sharers, target))

    def _covers(self, freed: set[int], target: set[int]) -> bool:
        left = self._snapshot.blocks.bytes_of(target - freed)
        if not left:
            return True
        whole = self._snapshot.blocks.bytes_of(target)
        return left <= whole * _NEGLIGIBLE or left <= min(MIB, whole / 4)

    def _options(
        self, holder: HolderSummary, sharers: list[Root], target: set[int]
    ) -> Iterator[_Option]:
        root = holder.root
        if root.source in (Source.HIDDEN, Source.GARBAGE):
            plan = self._planner.plan("clean", [])
            yield _Option(Fix((_CLEAN,)), plan, "None of your variables holds this.")
            return
        variables = [each for each in sharers if each.is_nameable]
        if root.is_nameable:
            options = self._options_for_a_variable(holder, variables, target)
        elif root.source is Source.LIBRARY:
            options = self._removals(holder, variables)
        else:
            return
        for option in options:
            if self._is_harmless_to_cuda_graphs(option):
                yield option

    def _options_for_a_variable(
        self, holder: HolderSummary, sharers: list[Root], target: set[int]
    ) -> Iterator[_Option]:
        paths = [path for each in holder.paths_to_parts.values() for path in each]
        on_the_way = [self._snapshot.object(path.node) for path in paths]
        # A cache, a hook or a paused function would be broken by tensors on the wrong device.
        is_in_code = any(is_a(value, *_CODE) for value in on_the_way)
        is_paused = any(is_a(value, *_PAUSED) for value in on_the_way)
        roots = [holder.root, *sharers]
        if GRAPH in holder.roles and not is_paused:
            yield self._command("detach", roots, target)
        viewed = sum(holder.small_views.values())
        if holder.small_views and not is_paused and viewed < self._spare_ram:
            yield self._command("compact", roots, target)
        if is_in_code:
            yield from self._removals(holder, sharers)
        elif not is_paused and holder.bytes < self._spare_ram:
            option = self._command("offload", roots, target)
            if self._snapshot.blocks.bytes_of(option.plan.freed) < self._spare_ram:
                yield option
        yield self._command("free", roots, target)
        if not is_in_code:
            yield from self._removals(holder, sharers)

    @cached_property
    def _spare_ram(self) -> float:
        return host_memory.available().bytes / 2

    def _is_harmless_to_cuda_graphs(self, option: _Option) -> bool:
        """Detaching frees only what autograd has saved, which is no input of a replay."""
        in_use = self._snapshot.cuda_graph_blocks
        if not in_use or option.fix.commands[0].verb == "detach":
            return True
        return in_use.isdisjoint(self._planner.freed_if_nothing_unseen(option.plan))

    def _command(self, verb: str, holding: list[Root], target: set[int]) -> _Option:
        """The command on the first of these variables, and on as few of the others as will do."""
        roots, plan = holding, self._planner.plan(verb, holding)
        while verb == "offload" and (partners := self._partners(roots, plan)):
            roots = roots + partners
            plan = self._planner.plan(verb, roots)
        if 1 < len(holding) <= _MOST_NAMES_TO_TRIM + 1 and self._covers(plan.freed, target):
            for other in holding[1:]:
                fewer = [each for each in roots if each is not other]
                smaller = self._planner.plan(verb, fewer)
                is_whole = verb != "offload" or not self._partners(fewer, smaller)
                if is_whole and self._covers(smaller.freed, target):
                    roots, plan = fewer, smaller
        names = tuple(root.label for root in roots)
        return _Option(Fix((Command(verb, names),)), plan, self._advice(verb, names, holding))

    def _advice(self, verb: str, names: tuple[str, ...], holding: list[Root]) -> str:
        if verb == "detach":
            return (
                "Keeps the values and drops their autograd graphs, so backward() no longer reaches "
                "through them. To prevent this, store .item() or .detach(), and evaluate under "
                "torch.no_grad()."
            )
        if verb == "compact":
            return "Keeps the values, in copies of their own and without autograd graphs."
        if verb == "offload":
            free = self._wording.mention("free", *(root.label for root in holding))
            return (
                "Keeps the values, on the CPU and without autograd graphs. "
                f"If you are done with them: {free}"
            )
        return f"Deletes {listed(names, len(names))}."

    def _partners(self, roots: list[Root], plan: Plan) -> list[Root]:
        """Other variables that an offload must name: one for each model or optimizer of the weights
        that move, or the next step would fail, and those that are tied to a tensor."""
        snapshot = self._snapshot
        named = snapshot.below_in_python(id(root) for root in roots)
        tied = [node for node, reason in plan.left.items() if reason == TIED]
        partners = set(self._graph.roots_holding(self._graph.blocks_of(tied)))
        for node in snapshot.above_in_python(plan.moved) - plan.moved:
            if snapshot.is_module(node) or snapshot.is_optimizer(node):
                parents = self._graph.parents[node]
                partners.update(self._graph.roots[n] for n in parents if n in self._graph.roots)
            if snapshot.is_optimizer(node) and node not in named:
                owners = [root for root in self._graph.roots_above([node]) if root.is_nameable]
                partners.update(sorted(owners, key=lambda root: root.label)[:1])
        found = [root for root in partners if root.is_nameable and root not in roots]
        return sorted(found, key=lambda root: root.label)

    def _removals(self, holder: HolderSummary, sharers: list[Root]) -> Iterator[_Option]:
        found = removals_for(self._snapshot, holder)
        if not found.statements:
            return
        statements = tuple(found.statements)
        advice = f"Loses what is kept in {listed(found.places)}."
        yield _Option(Fix((_CLEAN,), statements), self._planner.after_cuts(found.cuts), advice)
        if sharers:
            names = tuple(root.label for root in sharers)
            plan = self._planner.after_cuts(found.cuts | {id(root): () for root in sharers})
            advice += f" Deletes {listed(names, len(names))}."
            yield _Option(Fix((Command("free", names), _CLEAN), statements), plan, advice)

    def _in_words(self, root: Root, sharers: list[Root], target: set[int]) -> str:
        if root.is_nameable and not self._snapshot.cuda_graph_blocks.isdisjoint(target):
            return (
                "A live CUDA graph may read this, so it cannot be moved. Delete the graph first "
                "(`torch.compiler.reset()` for a compiled model); or, if no graph reads it: "
                + self._wording.mention("free", root.label)
            )
        advice = "No one step frees this: drop each reference to it."
        for each in (root, *sharers):
            if each.source is Source.THREAD:
                advice = f"It is in use ({each.label}): let that function return."
            elif each.source is Source.LIBRARY:
                advice = f"{each.module} keeps it: use its own call to clear or reset it."
            elif each.source is Source.NATIVE:
                advice = "C code keeps it, as for a registered callback: unregister it."
            else:
                continue
            break
        return f"{advice} Failing that: {self._wording.mention('release')}"


def _target(holder: HolderSummary) -> set[int]:
    """The blocks that a fix must free. What is lying about in a model can go without the model."""
    of_model = sum(holder.roles.get(role, 0) for role in MODEL_ROLES)
    if 0 < of_model <= holder.bytes * _MOSTLY_A_MODEL:
        return {address for address, role in holder.role_of.items() if role not in MODEL_ROLES}
    return set(holder.role_of)


def _side_effects(plan: Plan) -> str:
    if not plan.hidden:
        return ""
    labels = listed(sorted({root.label for root in plan.hidden}))
    if any(root.is_traceback for root in plan.hidden):
        return f" Drops {labels}, which ends post-mortem debugging (%debug)."
    return f" Drops {labels}."
