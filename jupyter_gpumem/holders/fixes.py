"""Choose the smallest step that frees a holder's memory."""

import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil

from ..probes import frames
from ..probes.objects import is_a
from ..units import MIB, listed
from .claims import GRAPH, MODEL_ROLES
from .graph import Cuts
from .plans import Plan, Planner
from .portrait import Portrait
from .roots import Root, Source
from .steps import Route
from .survey import Survey

CLEAN, RELEASE = "%gpumem clean", "%gpumem release"
_MEMOIZED = type(functools.lru_cache(len))
_CODE = (types.FunctionType, type, _MEMOIZED)
_PAUSED = (types.FrameType, types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)
_REMOVABLE = (Source.VARIABLE, Source.HIDDEN, Source.GARBAGE)
_MOST_NAMES_TO_TRIM = 8
_ADVICE = {
    "detach": "Keeps the values and drops their autograd graphs, so backward() no longer reaches "
    "through them. To prevent this, store .item() or .detach(), and evaluate under "
    "torch.no_grad().",
    "compact": "Keeps the values, in copies of their own and without autograd graphs.",
    "offload": "Keeps the values, on the CPU and without autograd graphs. "
    "If you are done with them: `%gpumem free {everyone}`",
    "free": "Deletes {listed}.",
}


class Fix(NamedTuple):
    code: str | None
    frees: int | None
    advice: str


class _Target(NamedTuple):
    blocks: set[int]
    bytes: int


class _Option(NamedTuple):
    code: str
    plan: Plan
    advice: str


class Fixer:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._graph = survey, survey.graph
        self._planner = Planner(survey)
        self._has_models = any(map(self._is_trained, self._graph.roots.values()))

    def fix(self, holder: Portrait, sharers: list[Root], role_of: dict[int, str]) -> Fix:
        # What is lying about in a model can go without the model.
        of_model = sum(holder.roles.get(role, 0) for role in MODEL_ROLES)
        target = _Target(set(holder.blocks), holder.bytes)
        if 0 < of_model <= holder.bytes * 3 / 4:
            loose = {a for a, node in holder.blocks.items() if role_of[node] not in MODEL_ROLES}
            target = _Target(loose, holder.bytes - of_model)
        tried = []
        for option in self._options(holder, sharers, target):
            if self._covers(option.plan.freed, target):
                frees = self._planner.net_bytes(option.plan) if option.plan.certain else None
                return Fix(option.code, frees, option.advice + _side_effects(option.plan))
            tried.append(option)
        if holder.root.source is not Source.NATIVE:
            for option in tried:
                if self._covers(self._planner.if_nothing_unseen(option.plan), target):
                    doubt = " Something that Python cannot see may hold this memory too."
                    doubt = doubt if self._survey.complete else ""
                    return Fix(
                        option.code, None, option.advice + _side_effects(option.plan) + doubt
                    )
        return Fix(None, None, _in_words(holder.root, sharers))

    def _covers(self, freed: set[int], target: _Target) -> bool:
        left = self._survey.blocks.bytes_of(target.blocks - freed)
        return left <= target.bytes / 50 or left <= min(MIB, target.bytes / 4)

    def _options(self, holder: Portrait, sharers: list[Root], target: _Target) -> Iterator[_Option]:
        source = holder.root.source
        if source in (Source.HIDDEN, Source.GARBAGE):
            yield _Option(CLEAN, self._planner.clean(), "None of your variables holds this.")
        elif source is Source.LIBRARY:
            yield from self._removals(holder, sharers)
        elif source is Source.VARIABLE and holder.root.code:
            others = [r for r in sharers if r.source is Source.VARIABLE and r.code]

            def command(name: str) -> _Option:
                return self._command(name, holder.root, others, target)

            on_the_way = [self._graph.objects[r.node] for trail in holder.trails for r in trail]
            is_in_code = any(is_a(value, *_CODE) for value in on_the_way)
            is_paused = any(is_a(value, *_PAUSED) for value in on_the_way)
            if GRAPH in holder.roles and not is_paused:
                yield command("detach")
            if holder.small_views and not is_paused:
                yield command("compact")
            if is_in_code:  # a cache or a hook would be broken by tensors on the wrong device
                yield from self._removals(holder, sharers)
            elif not is_paused and holder.bytes < psutil.virtual_memory().available / 2:
                yield command("offload")
            yield command("free")
            if not is_in_code:
                yield from self._removals(holder, sharers)

    def _command(self, name: str, root: Root, others: list[Root], target: _Target) -> _Option:
        """The command on as few names as will do."""
        plan_for = self._planner.for_command(name)
        roots = [root, *others]
        plan = plan_for(roots)
        if name == "offload":
            # A model and its optimizer move together, or the next step would fail.
            for _ in range(2 if self._has_models else 0):
                moving = [r for r in self._graph.roots_above(plan.moved) if self._is_trained(r)]
                if added := sorted(set(moving) - set(roots), key=lambda each: each.label):
                    roots += added
                    plan = plan_for(roots)
        if 0 < len(others) <= _MOST_NAMES_TO_TRIM and self._covers(plan.freed, target):
            for other in others:
                if name == "offload" and self._is_trained(other):
                    continue
                fewer = [each for each in roots if each is not other]
                if self._covers((smaller := plan_for(fewer)).freed, target):
                    roots, plan = fewer, smaller
        names = [each.label for each in roots]
        everyone = " ".join(each.label for each in (root, *others))
        advice = _ADVICE[name].format(everyone=everyone, listed=listed(names, len(names)))
        return _Option(f"%gpumem {name} {' '.join(names)}", plan, advice)

    def _is_trained(self, root: Root) -> bool:
        """Whether this is a variable with a model or an optimizer in it."""
        if root.source is not Source.VARIABLE or not root.code:
            return False
        graph = self._graph
        value = graph.objects[graph.children[id(root)][0]]
        return is_a(value, graph.reader.module_type, graph.reader.optimizer_type)

    def _removals(self, holder: Portrait, sharers: list[Root]) -> Iterator[_Option]:
        """Code that takes the memory out of a cache, a container, a class or a module."""
        graph = self._graph
        is_installed = holder.root.source is Source.LIBRARY and _is_installed(holder.root.module)
        statements: dict[str, str] = {}
        cuts: Cuts = {}
        for trail in holder.trails:
            removal = _removal(graph.objects.get, trail, is_installed)
            if removal is None or removal[0] in statements:
                continue
            statement, route, empties = removal
            statements[statement] = route.text
            if empties:
                cuts[route.node] = ()
            elif parent := self._parent_on(trail, route.node):
                kept = cuts[parent] = list(cuts.get(parent, graph.children[parent]))
                if route.node in kept:
                    kept.remove(route.node)  # one statement removes one name
        if not statements:
            return
        advice = f"Loses what is kept in {listed(list(statements.values()))}."
        code = "\n".join(statements)
        yield _Option(f"{code}\n{CLEAN}", self._planner.cut(cuts), advice)
        others = [root for root in sharers if root.source is Source.VARIABLE and root.code]
        if others:
            names = [root.label for root in others]
            plan = self._planner.cut(cuts | {id(root): () for root in others})
            advice += f" Deletes {listed(names, len(names))}."
            yield _Option(f"{code}\n%gpumem free {' '.join(names)}\n{CLEAN}", plan, advice)

    def _parent_on(self, trail: list[Route], node: int) -> int | None:
        """The node's parent on the trail, which may be the attribute dict of something on it."""
        on_trail, parents = {route.node for route in trail}, self._graph.parents
        found = (p for p in parents[node] if p in on_trail or not on_trail.isdisjoint(parents[p]))
        return next(found, None)


def _removal(
    object_of: Callable[[int], object], trail: list[Route], is_installed: bool
) -> tuple[str, Route, bool] | None:
    """The narrowest statement that cuts a trail, where it cuts, and whether it empties that."""
    for route in trail:
        if route.code and type(object_of(route.node)) is _MEMOIZED:
            return f"{route.code}.cache_clear()", route, True
    for route in () if is_installed else reversed(trail):  # a library's insides are not ours
        if route.code and is_a(object_of(route.node), list, dict, set, deque):
            return f"{route.code}.clear()", route, True
        if route.removal:
            return route.removal, route, False
    return None


def _is_installed(module: str | None) -> bool:
    found = sys.modules.get(module or "")
    path = vars(found).get("__file__") if type(found) is types.ModuleType else None
    return type(path) is not str or frames.is_library_file(path)


def _side_effects(plan: Plan) -> str:
    slots = [root.slot for root in plan.hidden if root.slot]
    labels = list(dict.fromkeys(slot.label for slot in slots))
    ends_debug = ", which ends %debug" if any(slot.sort == "traceback" for slot in slots) else ""
    return f" Drops {listed(sorted(labels))}{ends_debug}." if labels else ""


def _in_words(root: Root, sharers: list[Root]) -> str:
    obstacle = next((r for r in (root, *sharers) if r.source not in _REMOVABLE), root)
    last_resort = f" Failing that: {RELEASE}"
    if obstacle.source is Source.THREAD:
        return f"It is in use ({obstacle.label}): let that function return." + last_resort
    if obstacle.source is Source.LIBRARY:
        return f"{obstacle.module} keeps it: use its own call to clear or reset it." + last_resort
    if obstacle.source is Source.NATIVE:
        return "C code keeps it, as for a registered callback: unregister it." + last_resort
    return f"No one step frees this: drop each reference to it.{last_resort}"
