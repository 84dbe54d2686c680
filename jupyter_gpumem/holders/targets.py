"""Resolve what the user types after a command: a variable, or a path as `why` prints it."""

import ast
import difflib
import re
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Any, NamedTuple

from ..errors import GpumemError
from ..interpreter.objects import is_a, own_attributes, sequence_items
from ..pytorch import runtime, tensors
from . import messages
from .attribution import Attribution
from .members import Member, Slot, members, property_member
from .path_syntax import STEP
from .paths import RetentionPath
from .roots import Root, RootProvider, Source
from .snapshot import HeapSnapshot
from .summary import HolderSummary

_STEP = re.compile(STEP)

# These limit the search for the other values that `free` would delete.
_MOST_MEMBERS = 1000
_MOST_LOOKED_INTO = 8
_MOST_LEVELS = 2


class Edge(NamedTuple):
    parent: int
    node: int


@dataclass(eq=False)
class Target:
    """The references that one name or path stands for. A path with `[*]` stands for several."""

    label: str
    root: Root | None = None  # This is None if the target leads to no GPU memory.
    edges: list[Edge] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)  # `free` empties these.
    is_variable: bool = False

    @property
    def nodes(self) -> list[int]:
        return [edge.node for edge in self.edges]

    @property
    def can_be_freed(self) -> bool:
        if self.slots:
            return all(slot.can_be_emptied for slot in self.slots)
        if self.is_variable:
            return True
        return self.root is not None and self.root.source is Source.HIDDEN


def of_variable(snapshot: HeapSnapshot, root: Root) -> Target:
    return Target(root.label, root, [Edge(id(root), snapshot.node_of(root))], is_variable=True)


def nodes_of(targets: list[Target]) -> list[int]:
    nodes = []
    for target in targets:
        nodes += target.nodes
    return nodes


def start_of(path: str) -> str:
    """Return the name that a path starts with."""
    return _STEP.split(path, maxsplit=1)[0]


def resolve(snapshot: HeapSnapshot, variables: list[str], path: str) -> Target:
    """Find a variable or a path. Raise GpumemError if there is none."""
    if path in variables:
        roots = snapshot.graph.variables_named([path])
        if roots:
            return of_variable(snapshot, roots[0])
        return Target(path, is_variable=True)
    try:
        return _resolve_expression(snapshot, variables, path)
    except GpumemError:
        target = _resolve_printed_path(snapshot, path)
        if target is None:
            raise
        return target


def without_a_map(provider: RootProvider, path: str) -> Target:
    """Find a variable or a path where the allocator has no map. The target has no edges."""
    variables = provider.variable_names()
    if path in variables:
        return Target(path, is_variable=True)
    if not runtime.loaded():
        raise _no_such_variable(path, variables)
    with tensors.undisturbed():
        matches = _follow(provider.namespace, variables, path)
        return Target(path, slots=[member.slot for member in matches])


def value_at(provider: RootProvider, path: str) -> Any:
    """Return the first object that a path leads to. Raise GpumemError if there is none."""
    return _follow(provider.namespace, provider.variable_names(), path)[0].value


def check_early(provider: RootProvider, path: str) -> None:
    """Refuse a mistyped variable before any time is spent on a search."""
    variables = provider.variable_names()
    if not path.isidentifier() or path in variables:
        return
    hidden_labels = {reference.label for reference in provider.hidden_references()}
    if path not in hidden_labels:
        raise _no_such_variable(path, variables)


def other_values(snapshot: HeapSnapshot, targets: list[Target]) -> list[str]:
    """Return the paths of values inside the targets that are not on a GPU, but would go too."""
    paths = []
    for target in targets:
        for node in target.nodes[:_MOST_LOOKED_INTO]:
            paths += _other_values_in(snapshot, node, target.label, _MOST_LEVELS)
    return list(dict.fromkeys(paths))


def _other_values_in(snapshot: HeapSnapshot, node: int, path: str, levels: int) -> list[str]:
    if not levels or snapshot.is_module(node) or snapshot.is_optimizer(node):
        return []
    paths = []
    looked_into = 0
    for member in islice(members(snapshot.object(node)), _MOST_MEMBERS):
        if member.value is None or member.is_private or _is_a_cuda_tensor(member.value):
            continue
        if id(member.value) not in snapshot.graph.parents:
            paths.append(path + member.word)
        elif looked_into < _MOST_LOOKED_INTO:
            looked_into += 1
            paths += _other_values_in(snapshot, id(member.value), path + member.word, levels - 1)
    return paths


def _is_a_cuda_tensor(value: object) -> bool:
    """A parked or a spilled one is in no search of the GPUs, but is no other kind of value."""
    reader = tensors.reader()
    return is_a(value, reader.tensor_type) and reader.card(value) is not None


def _no_such_variable(name: str, variables: list[str]) -> GpumemError:
    similar = difflib.get_close_matches(name, variables, 1)
    return GpumemError(messages.no_such_variable(name, similar))


def _resolve_expression(snapshot: HeapSnapshot, variables: list[str], path: str) -> Target:
    target = Target(path)
    for member in _follow(snapshot.namespace, variables, path):
        parent = _parent_in_graph(snapshot, member)
        if parent is not None:
            target.edges.append(Edge(parent, id(member.value)))
        # A wildcard stands only for the members that lead to GPU memory.
        if parent is not None or "[*]" not in path:
            target.slots.append(member.slot)
    if not target.slots:
        raise GpumemError(messages.no_match(path))

    roots = snapshot.graph.variables_named([start_of(path)])
    if not roots:
        roots = snapshot.graph.roots_above(target.nodes)
    target.root = min(roots, key=lambda root: (root.source, root.label), default=None)
    return target


def _parent_in_graph(snapshot: HeapSnapshot, member: Member) -> int | None:
    """Return the node that refers to the member, or None if the member leads to no GPU memory."""
    graph = snapshot.graph
    owner = id(member.owner)
    parents = graph.parents.get(id(member.value), [])
    # From Python 3.13 on, an instance can refer to its attributes directly, without its `__dict__`.
    for node in (id(member.slot.container), owner):
        if node in parents:
            return node
    # The parent may also be a class's dict, or the root that stands for a module or a class.
    for node in parents:
        for candidate in (node, *graph.parents[node]):
            root = graph.roots.get(candidate)
            if candidate == owner or (root and id(root.subject) == owner):
                return node
    return None


def _follow(namespace: dict[str, Any], variables: list[str], path: str) -> list[Member]:
    """Return the members at the end of a path."""
    followed = start_of(path)
    if followed not in variables:
        raise _no_such_variable(followed, variables)
    steps = _STEP.findall(path)
    if not steps or followed + "".join(steps) != path:
        raise GpumemError(messages.not_a_path(path))

    owners = {id(namespace[followed]): namespace[followed]}
    matches: list[Member] = []
    for step in steps:
        matches = []
        for owner in owners.values():
            matches += _matching_members(owner, step)
        if not matches:
            raise GpumemError(messages.no_such_member(followed, step))
        owners = {id(member.value): member.value for member in matches}
        followed += step
    return matches


def _matching_members(owner: object, step: str) -> list[Member]:
    if step == "[*]":
        return [member for member in members(owner) if member.is_item]
    if step.startswith("."):
        stored = [member for member in members(owner) if member.word == step]
        if stored:
            return stored
        forwarded = property_member(owner, step[1:])
        if forwarded:
            return [forwarded]
        return []

    try:
        key = ast.literal_eval(step[1:-1])
    except (ValueError, SyntaxError):
        raise GpumemError(messages.bad_key(step)) from None
    if type(key) is int and key < 0:
        key += len(sequence_items(owner))
    matches = [member for member in members(owner) if member.has_key(key)]
    # The outputs of transformers' models store each item a second time, as an attribute.
    if matches and type(key) is str and own_attributes(owner).get(key) is matches[0].value:
        matches += _matching_members(owner, f".{key}")
    return matches


def _resolve_printed_path(snapshot: HeapSnapshot, text: str) -> Target | None:
    """Find a path that is not an expression, like `Out[7]` or `last traceback → x in train()`."""
    for root in snapshot.graph.roots_from(Source.HIDDEN):
        if root.label == text:
            return Target(text, root, [Edge(id(root), snapshot.node_of(root))])
    attribution = Attribution(snapshot)
    for share in attribution.shares:
        if not share.blocks or not text.startswith(share.root.label):
            continue
        summary = HolderSummary(snapshot, attribution, share, share.blocks)
        for paths in summary.paths_to_parts.values():
            for previous, path in pairwise(paths):
                if path.text == text:
                    return _target_of_step(snapshot, share.root, previous, path)
    return None


def _target_of_step(
    snapshot: HeapSnapshot, root: Root, previous: RetentionPath, path: RetentionPath
) -> Target:
    owner = snapshot.object(previous.node)
    if owner is None:
        owner = root.subject
    slots = [member.slot for member in members(owner, {path.node})]
    return Target(path.text, root, [Edge(path.parent, path.node)], slots[:1])
