"""Write the statements that take memory out of a cache, a container, a class or a module."""

import functools
import sys
import types
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..interpreter import libraries
from ..interpreter.objects import attributes, descends_from, is_a, own_attributes
from .members import method_call
from .paths import RetentionPath
from .roots import Root, Source
from .snapshot import HeapSnapshot
from .summary import HolderSummary

MEMOIZED = type(functools.lru_cache(len))


@dataclass
class Removals:
    """Statements, the paths that they empty, and the references that they cut."""

    statements: list[str] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    cuts: dict[int, Sequence[int]] = field(default_factory=dict)


class _Removal(NamedTuple):
    statement: str
    path: RetentionPath
    depth: int


def removals_for(snapshot: HeapSnapshot, holder: HolderSummary) -> Removals:
    """Choose the narrowest statement that cuts the path to each part of a holder."""
    chosen = []
    for paths in holder.paths_to_parts.values():
        removal = _cache_clear(snapshot, paths) or _innermost_removal(snapshot, holder.root, paths)
        if removal:
            chosen.append(removal)
    # The innermost goes first, so that no statement goes through what an earlier one has emptied.
    chosen.sort(key=lambda removal: -removal.depth)

    removals = Removals()
    for statement, path, _ in chosen:
        if statement in removals.statements:
            continue
        removals.statements.append(statement)
        removals.places.append(path.text)
        if statement == path.removal:
            kept = list(removals.cuts.get(path.parent, snapshot.graph.children[path.parent]))
            if path.node in kept:
                kept.remove(path.node)  # If the parent has a second name for the node, that stays.
            removals.cuts[path.parent] = kept
        else:
            removals.cuts[path.node] = _kept_by_clear(snapshot, path.node)
    return removals


def is_metric(value: object) -> bool:
    return descends_from(value, "torchmetrics", "Metric")


def resets_for(snapshot: HeapSnapshot, holder: HolderSummary) -> Removals:
    """A metric keeps every batch in lists, and its own `reset()` empties them."""
    removals = Removals()
    for paths in holder.paths_to_parts.values():
        metrics = [path for path in paths if is_metric(snapshot.object(path.node))]
        if not metrics:
            continue
        metric = metrics[0]
        if not metric.code or metric.text in removals.places:
            continue
        removals.statements.append(f"{metric.code}.reset()")
        removals.places.append(metric.text)
        state = own_attributes(snapshot.object(metric.node))
        for name in state.get("_defaults", ()):
            if type(state.get(name)) is list:
                removals.cuts[id(state[name])] = ()
    return removals


def _cache_clear(snapshot: HeapSnapshot, paths: list[RetentionPath]) -> _Removal | None:
    for depth, path in enumerate(paths):
        value = snapshot.object(path.node)
        if type(value) is MEMOIZED:
            call = method_call(path.code, value, "cache_clear")
            if call:
                return _Removal(call, path, depth)
    return None


def _innermost_removal(
    snapshot: HeapSnapshot, root: Root, paths: list[RetentionPath]
) -> _Removal | None:
    for depth in reversed(range(_first_depth_to_change(snapshot, root, paths), len(paths))):
        path = paths[depth]
        value = snapshot.object(path.node)
        # `clear()` removes the items of a container, but not its attributes.
        goes_on_by_attribute = depth + 1 < len(paths) and paths[depth + 1].attribute
        if is_a(value, list, dict, set, deque) and not (goes_on_by_attribute or path.is_internal):
            call = method_call(path.code, value, "clear")
            if call:
                return _Removal(call, path, depth)
        if path.removal:
            return _Removal(path.removal, path, depth)
    return None


def _first_depth_to_change(snapshot: HeapSnapshot, root: Root, paths: list[RetentionPath]) -> int:
    """An installed library's containers are never emptied, but a user's module under it may be."""
    if root.source is not Source.LIBRARY or _is_users_module(sys.modules.get(root.module or "")):
        return 0
    for depth, path in enumerate(paths):
        if _is_users_module(snapshot.object(path.node)):
            return depth + 1
    return len(paths)


def _kept_by_clear(snapshot: HeapSnapshot, node: int) -> list[int]:
    """A container keeps its attributes when it is emptied, and a cache keeps its function."""
    container = snapshot.object(node)
    staying = {id(value) for _, value in attributes(container)}
    staying.add(id(own_attributes(container)))
    return [child for child in snapshot.graph.children[node] if child in staying]


def _is_users_module(value: object) -> bool:
    if not is_a(value, types.ModuleType):
        return False
    file = own_attributes(value).get("__file__")
    return type(file) is str and not libraries.is_library_file(file)
