"""Statements that take memory out of a cache, a container, a class or a module."""

import functools
import sys
import types
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..interpreter import libraries
from ..interpreter.objects import attributes, descends_from, is_a, own_attributes
from .expressions import CodeWriter
from .paths import RetentionPath
from .roots import Root, Source
from .snapshot import HeapSnapshot
from .summary import HolderSummary

MEMOIZED = type(functools.lru_cache(len))


@dataclass
class Removals:
    """The narrowest statement that cuts the path to each part of a holder."""

    statements: list[str] = field(default_factory=list)
    places: list[str] = field(default_factory=list)  # what each one empties, in words
    cuts: dict[int, Sequence[int]] = field(default_factory=dict)


def removals_for(snapshot: HeapSnapshot, holder: HolderSummary) -> Removals:
    choices = []
    for paths in holder.paths_to_parts.values():
        if choice := _narrowest(snapshot, paths, _is_installed(holder.root)):
            choices.append(choice)
    found = Removals()
    # Innermost first, so that no statement goes through what an earlier one has emptied.
    for _, statement, path in sorted(choices, key=lambda choice: -choice[0]):
        if statement in found.statements:
            continue
        found.statements.append(statement)
        found.places.append(path.text)
        if statement == path.removal:
            kept = list(found.cuts.get(path.parent, snapshot.graph.children[path.parent]))
            if path.node in kept:
                kept.remove(path.node)  # one statement removes one name
            found.cuts[path.parent] = kept
        else:
            found.cuts[path.node] = _kept_by_clear(snapshot, path.node)
    return found


def is_metric(value: object) -> bool:
    return descends_from(value, "torchmetrics", "Metric")


def resets_for(snapshot: HeapSnapshot, holder: HolderSummary) -> Removals:
    """A metric keeps each batch in lists, which its own `reset()` empties."""
    found = Removals()
    for paths in holder.paths_to_parts.values():
        metrics = [path for path in paths if is_metric(snapshot.object(path.node))]
        if not metrics or not metrics[0].code or metrics[0].text in found.places:
            continue
        found.statements.append(f"{metrics[0].code}.reset()")
        found.places.append(metrics[0].text)
        state = own_attributes(snapshot.object(metrics[0].node))
        for name in state.get("_defaults", ()):
            if type(state.get(name)) is list:
                found.cuts[id(state[name])] = ()
    return found


def _narrowest(
    snapshot: HeapSnapshot, paths: list[RetentionPath], is_installed: bool
) -> tuple[int, str, RetentionPath] | None:
    """The statement, with the depth and the path at which it acts."""
    writer = CodeWriter(snapshot.namespace)
    for depth, path in enumerate(paths):
        value = snapshot.object(path.node)
        if type(value) is MEMOIZED and (call := writer.call(path.code, value, "cache_clear")):
            return depth, call, path
    steps = list(enumerate(paths))
    if is_installed:  # its containers are not ours to empty, but a script's that it keeps are
        scripts = [depth for depth, path in steps if _is_users_module(snapshot.object(path.node))]
        steps = steps[scripts[0] + 1 :] if scripts else []
    for depth, path in reversed(steps):
        value = snapshot.object(path.node)
        onward = paths[depth + 1 : depth + 2]
        is_in_an_item = not any(each.attribute for each in onward) and not path.is_internal
        is_container = is_in_an_item and is_a(value, list, dict, set, deque)
        if is_container and (call := writer.call(path.code, value, "clear")):
            return depth, call, path
        if path.removal:
            return depth, path.removal, path
    return None


def _kept_by_clear(snapshot: HeapSnapshot, node: int) -> list[int]:
    """Emptying a container or a cache leaves its attributes, and a cache's function."""
    value = snapshot.object(node)
    staying = {id(own_attributes(value))} | {id(each) for _, each in attributes(value)}
    return [child for child in snapshot.graph.children[node] if child in staying]


def _is_installed(root: Root) -> bool:
    module = sys.modules.get(root.module or "")
    return root.source is Source.LIBRARY and not _is_users_module(module)


def _is_users_module(value: object) -> bool:
    path = own_attributes(value).get("__file__")
    return (
        is_a(value, types.ModuleType) and type(path) is str and not libraries.is_library_file(path)
    )
