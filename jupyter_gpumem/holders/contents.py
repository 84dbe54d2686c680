"""List what is inside a holder. Members that repeat are listed once, as in `net[*].weight`."""

from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from ..interpreter.objects import class_name, own_attributes
from ..pytorch import tensors
from ..results.holders import Content
from ..units import counted, listed
from .attribution import Attribution
from .members import UNWRITABLE_KEY, Member, members
from .snapshot import HeapSnapshot

_WILDCARD = "[*]"
_MOST_SEPARATE_ITEMS = 6
_MOST_ROWS = 10
_MOST_LEVELS = 24
# These are fractions of the holder's bytes.
_WORTH_OPENING = 0.15
_WORTH_A_ROW = 0.02

Sizes = Mapping[int, int]  # This gives the bytes at and below each node.


@dataclass
class Group:
    """The nodes that one path stands for."""

    word: str  # This is the last step of the path, or the whole path of a group with no parent.
    nodes: list[int] = field(default_factory=list)
    parent: "Group | None" = None
    depth: int = 0
    keys: dict[str, None] = field(default_factory=dict)  # The path's wildcards stand for these.
    is_registered: bool = False  # The nodes are parameters or buffers of a module.
    is_private: bool = False  # The path has a private attribute.
    has_wildcard: bool = False

    def bytes(self, sizes: Sizes) -> int:
        return sum(sizes.get(node, 0) for node in self.nodes)

    def new_subgroup(self, word: str) -> "Group":
        return Group(
            word,
            parent=self,
            depth=self.depth + 1,
            keys=dict(self.keys),
            is_private=self.is_private,
            has_wildcard=self.has_wildcard or word == _WILDCARD,
        )


class Contents:
    """Groups nodes along the attribution's tree, so that each block is in only one group."""

    def __init__(
        self, snapshot: HeapSnapshot, attribution: Attribution, sizes: Sizes, weights: Sizes
    ) -> None:
        self._snapshot = snapshot
        self._attribution = attribution
        self._sizes = sizes
        self._weights = weights

    def rows(self, top: Group) -> tuple[Content, ...]:
        """Return the largest groups, each opened as far as is informative."""
        total = self._bytes(top)
        finished: list[Group] = []
        pending = [top]
        while pending:
            pending.sort(key=self._bytes)
            group = pending.pop()
            subgroups = []
            if self._is_worth_opening(group, total):
                least = total * _WORTH_A_ROW
                subgroups = [sub for sub in self._subgroups(group) if self._bytes(sub) >= least]
            has_room = len(finished) + len(pending) + len(subgroups) <= _MOST_ROWS
            explains_most = sum(map(self._bytes, subgroups)) >= self._bytes(group) / 2
            if group is top or (has_room and explains_most):
                pending += subgroups
            else:
                finished.append(group)

        finished.sort(key=self._bytes, reverse=True)
        rows = []
        for group in finished[:_MOST_ROWS]:
            rows.append(Content(self.path_of(group), self._bytes(group), self._describe(group)))
        return tuple(rows)

    def cover(self, top: Group, wanted: Sizes, unwanted: Container[int]) -> list[Group]:
        """Return the highest groups that have some `wanted` bytes and no `unwanted` node."""
        covering = []
        pending = [top]
        while pending:
            for group in self._subgroups(pending.pop()):
                if group.is_registered or not group.bytes(wanted):
                    continue
                if any(node in unwanted for node in group.nodes):
                    pending.append(group)
                else:
                    covering.append(group)
        return sorted(covering, key=lambda group: -group.bytes(wanted))

    def path_of(self, group: Group) -> str:
        """Write a group's path. The steps before any wildcard are public ones, where possible."""
        if group.parent is None:
            return group.word
        if group.is_private and not group.has_wildcard and len(group.nodes) == 1:
            path = self._attribution.paths_to(group.nodes[0])[-1]
            if path.code and not path.is_private and not path.is_shortened:
                return path.text
        return self.path_of(group.parent) + group.word

    def _bytes(self, group: Group) -> int:
        return group.bytes(self._sizes)

    def _is_worth_opening(self, group: Group, total: int) -> bool:
        snapshot = self._snapshot
        if self._bytes(group) < total * _WORTH_OPENING:
            return False
        if not snapshot.index.tensors.isdisjoint(group.nodes):
            return False
        if group.parent is None or snapshot.modules.isdisjoint(group.nodes):
            return True
        if group.bytes(self._weights) != self._bytes(group):
            return True
        # A layer that has only weights, and no layers inside it, is one row.
        return any(own_attributes(snapshot.object(node)).get("_modules") for node in group.nodes)

    def _subgroups(self, group: Group) -> list[Group]:
        if group.depth >= _MOST_LEVELS:
            return []
        subgroups: dict[str, Group] = {}
        for node in group.nodes:
            attributed = self._attributed_members(node)
            items = [member for member in attributed if member.is_item]
            merges_items = _are_many_of_a_kind(items, len(group.nodes))
            for member in attributed:
                word = member.word
                if merges_items and member.is_item:
                    word = _WILDCARD
                if word not in subgroups:
                    subgroups[word] = group.new_subgroup(word)
                subgroup = subgroups[word]
                subgroup.nodes.append(id(member.value))
                subgroup.is_registered |= member.registry in ("_parameters", "_buffers")
                subgroup.is_private |= member.is_private
                key = member.slot.key
                if word == _WILDCARD and type(key) is str and not key.isdigit():
                    subgroup.keys[key] = None
        return list(subgroups.values())

    def _attributed_members(self, node: int) -> list[Member]:
        """Return the members whose bytes were attributed through this very object."""
        parent_of = self._attribution.parent
        attributed: dict[int, Member] = {}
        for member in members(self._snapshot.object(node), among=self._sizes):
            child = id(member.value)
            if not self._sizes[child]:
                continue
            parent = parent_of[child]
            # The dict of a class lies between the class and its attributes.
            if parent in (node, id(member.slot.container)) or parent_of.get(parent) == node:
                attributed.setdefault(child, member)
        return list(attributed.values())

    def _describe(self, group: Group) -> str:
        tensor_nodes = self._snapshot.index.tensors
        counts: Counter[str] = Counter()
        for node in group.nodes:
            value = self._snapshot.object(node)
            if node in tensor_nodes:
                counts[tensors.reader().summary(value)] += 1
            else:
                counts[class_name(type(value))] += 1

        if len(counts) > 2:
            noun = "tensor" if tensor_nodes.issuperset(group.nodes) else "object"
            description = counted(len(group.nodes), noun)
        else:
            description = listed([_times(count, kind) for kind, count in counts.items()])
        if group.keys:
            description += f", under {listed(list(group.keys))}"
        return description


def _times(count: int, kind: str) -> str:
    if count == 1:
        return kind
    return f"{count:,} × {kind}"


def _are_many_of_a_kind(items: list[Member], owner_count: int) -> bool:
    """Whether the items are many of a kind, and not a few things that each have a meaning."""
    words = [item.word for item in items]
    if UNWRITABLE_KEY in words:
        return True
    are_named_layers = all(word.startswith(".") for word in words)
    if are_named_layers:
        classes = {id(type(item.value)) for item in items}
        return len(items) > _MOST_SEPARATE_ITEMS and len(classes) == 1
    are_numbered_layers = items[0].registry is not None
    if are_numbered_layers:
        return len(items) > 1 or owner_count > 1
    return len(items) > _MOST_SEPARATE_ITEMS
