"""What a command is aimed at: a variable, or a path as `why` prints it."""

import ast
import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from ..errors import GpumemError
from ..interpreter.objects import own_attributes, sequence_items
from ..pytorch import runtime, tensors
from .attribution import Attribution
from .members import Member, Slot, members
from .path_syntax import STEP
from .roots import Root, RootProvider, Source
from .snapshot import HeapSnapshot
from .summary import HolderSummary

_STEP = re.compile(STEP)


@dataclass(eq=False)
class Target:
    """The references that one name or path stands for. With `[*]`, there are several."""

    label: str
    root: Root | None = None  # that it is under; None if that leads to no GPU memory
    edges: list[tuple[int, int]] = field(default_factory=list)  # each from a parent to a node
    slots: list[Slot] = field(default_factory=list)  # what `free` empties
    is_variable: bool = False

    @property
    def nodes(self) -> list[int]:
        return [node for _, node in self.edges]

    @property
    def can_be_freed(self) -> bool:
        if self.slots:
            return all(slot.can_be_emptied for slot in self.slots)
        return self.is_variable or (self.root is not None and self.root.source is Source.HIDDEN)


def of_variable(snapshot: HeapSnapshot, root: Root) -> Target:
    return Target(root.label, root, [(id(root), snapshot.node_of(root))], is_variable=True)


def nodes_of(targets: list[Target]) -> list[int]:
    return [node for target in targets for node in target.nodes]


def start_of(path: str) -> str:
    return _STEP.split(path, maxsplit=1)[0]


def resolve(snapshot: HeapSnapshot, variables: list[str], path: str) -> Target:
    """Raises GpumemError if there is no such variable or path."""
    if path in variables:
        roots = snapshot.graph.variables_named([path])
        return of_variable(snapshot, roots[0]) if roots else Target(path, is_variable=True)
    try:
        return _by_steps(snapshot, variables, path)
    except GpumemError:
        if target := _by_its_words(snapshot, path):
            return target
        raise


def without_a_map(provider: RootProvider, path: str) -> Target:
    """All that can be known of a target where the heap cannot be searched."""
    variables = provider.variable_names()
    if path in variables:
        return Target(path, is_variable=True)
    if not runtime.loaded():
        raise _no_such_variable(path, variables)
    with tensors.undisturbed():
        found = _follow(provider.namespace, variables, path)
        return Target(path, slots=[member.slot for _, member in found])


def value_at(provider: RootProvider, path: str) -> Any:
    """Raises GpumemError if there is none."""
    return _follow(provider.namespace, provider.variable_names(), path)[0][1].value


def check_early(provider: RootProvider, path: str) -> None:
    """Refuse a mistyped variable without a search."""
    variables = provider.variable_names()
    is_hidden = any(each.label == path for each in provider.hidden_references())
    if path.isidentifier() and path not in variables and not is_hidden:
        raise _no_such_variable(path, variables)


def _no_such_variable(name: str, variables: list[str]) -> GpumemError:
    close = difflib.get_close_matches(name, variables, 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return GpumemError(f"There is no variable named {name!r}.{hint}")


def _by_steps(snapshot: HeapSnapshot, variables: list[str], path: str) -> Target:
    graph, target = snapshot.graph, Target(path)
    for owner, member in _follow(snapshot.namespace, variables, path):
        parent = _parent(snapshot, owner, member)
        if parent is not None:
            target.edges.append((parent, id(member.value)))
        if parent is not None or "[*]" not in path:
            target.slots.append(member.slot)
    roots = graph.variables_named([start_of(path)]) or graph.roots_above(target.nodes)
    target.root = min(roots, key=lambda root: (root.source, root.label), default=None)
    if not target.slots:
        raise GpumemError(f"Nothing that matches {path} holds GPU memory.")
    return target


def _parent(snapshot: HeapSnapshot, owner: int, member: Member) -> int | None:
    """The node that refers to the member. None if the member leads to no GPU memory."""
    graph = snapshot.graph
    parents = graph.parents.get(id(member.value), [])
    # From Python 3.13 on, an instance can refer to its attributes past its `__dict__`.
    for node in (id(member.slot.container), owner):
        if node in parents:
            return node
    for node in parents:  # a class's dict, or the root that stands for a module or a class
        for above in (node, *graph.parents[node]):
            if above == owner or (above in graph.roots and id(graph.roots[above].subject) == owner):
                return node
    return None


def _follow(namespace: dict[str, Any], variables: list[str], path: str) -> list[tuple[int, Member]]:
    """The members at the end of a path, each with the node of its owner."""
    so_far = start_of(path)
    if so_far not in variables:
        raise _no_such_variable(so_far, variables)
    steps = _STEP.findall(path)
    if not steps or so_far + "".join(steps) != path:
        raise GpumemError(f"{path!r} is neither a variable nor a path such as runs['a'].model.")
    owners, found = [namespace[so_far]], []
    for step in steps:
        found = [(id(owner), member) for owner in owners for member in _matching(owner, step)]
        if not found:
            raise GpumemError(f"{so_far} has no {step}. (A property is not followed.)")
        owners, so_far = list({id(m.value): m.value for _, m in found}.values()), so_far + step
    return found


def _matching(owner: object, step: str) -> Iterator[Member]:
    if step == "[*]":
        return (member for member in members(owner) if member.is_item)
    if step.startswith("."):
        return (each for each in members(owner) if each.slot.is_attribute and each.word == step)
    try:
        key = ast.literal_eval(step[1:-1])
    except (ValueError, SyntaxError):
        raise GpumemError(
            f"In {step}, the key must be a number, a string in quotes, or *."
        ) from None
    if type(key) is int and key < 0 and (items := sequence_items(owner)):
        key += len(items)
    found = [member for member in members(owner) if member.has_key(key)]
    if found and type(key) is str and own_attributes(owner).get(key) is found[0].value:
        found += _matching(owner, f".{key}")  # transformers' outputs keep each item twice
    return iter(found)


def _by_its_words(snapshot: HeapSnapshot, text: str) -> Target | None:
    """A path that is no expression, such as `Out[7]` or `last traceback → x in train()`."""
    for root in snapshot.graph.roots_from(Source.HIDDEN):
        if root.label == text:
            return Target(text, root, [(id(root), snapshot.node_of(root))])
    attribution = Attribution(snapshot)
    for share in attribution.shares:
        if not share.blocks:
            continue
        root = share.root
        summary = HolderSummary(snapshot, attribution, share, share.blocks)
        for paths in summary.paths_to_parts.values():
            for before, path in pairwise(paths):
                if path.text == text:
                    owner = snapshot.object(before.node)
                    inside = members(root.subject if owner is None else owner)
                    slots = [each.slot for each in inside if id(each.value) == path.node]
                    return Target(text, root, [(path.parent, path.node)], slots[:1])
    return None
