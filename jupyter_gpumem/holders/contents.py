"""Open a holder up. Members that repeat, like a model's layers, count as one: `net[*].weight`."""

from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from ..interpreter.objects import class_name, own_attributes
from ..pytorch import tensors
from ..results.holders import Content
from ..units import counted, listed
from .attribution import Attribution
from .members import Member, members
from .snapshot import HeapSnapshot

_FEW = 6  # more items than this are taken together
_MOST_ROWS, _MOST_STEPS = 10, 24
_WORTH_OPENING, _WORTH_A_ROW = 0.15, 0.02  # shares of the holder's bytes

Sizes = Mapping[int, int]  # bytes at and below each node


@dataclass
class Group:
    """The nodes that one path stands for."""

    path: str
    nodes: list[int] = field(default_factory=list)
    names: dict[str, None] = field(default_factory=dict)  # the keys that its last `[*]` stands for
    is_registered: bool = False  # a module's parameters or buffers
    depth: int = 0

    def bytes(self, sizes: Sizes) -> int:
        return sum(sizes.get(node, 0) for node in self.nodes)


class Contents:
    """Goes down the attribution's tree, so that each block is in one group only."""

    def __init__(
        self, snapshot: HeapSnapshot, attribution: Attribution, sizes: Sizes, weights: Sizes
    ) -> None:
        self._snapshot, self._attribution = snapshot, attribution
        self._sizes, self._weights = sizes, weights

    def rows(self, top: Group) -> tuple[Content, ...]:
        """The largest parts, each as far down as is still telling."""
        total = top.bytes(self._sizes)
        done: list[Group] = []
        pending = [top]
        while pending:
            pending.sort(key=lambda each: each.bytes(self._sizes))
            group = pending.pop()
            parts = self._parts(group) if self._is_worth_opening(group, total) else []
            parts = [each for each in parts if each.bytes(self._sizes) >= total * _WORTH_A_ROW]
            shown = sum(each.bytes(self._sizes) for each in parts)
            has_room = len(done) + len(pending) + len(parts) <= _MOST_ROWS
            if group is top or (has_room and shown >= group.bytes(self._sizes) / 2):
                pending += parts
            else:
                done.append(group)
        done.sort(key=lambda each: -each.bytes(self._sizes))
        rows = [Content(each.path, each.bytes(self._sizes), self._what(each)) for each in done]
        return tuple(rows[:_MOST_ROWS])

    def cover(self, top: Group, wanted: Sizes, unwanted: Container[int]) -> list[Group]:
        """The highest groups that have some of the `wanted` bytes and no `unwanted` node."""
        found, pending = [], [top]
        while pending:
            for part in self._parts(pending.pop()):
                if not part.bytes(wanted) or part.is_registered:
                    continue
                if any(node in unwanted for node in part.nodes):
                    pending.append(part)
                else:
                    found.append(part)
        return sorted(found, key=lambda each: -each.bytes(wanted))

    def _has_modules(self, group: Group) -> bool:
        return any(self._snapshot.is_module(node) for node in group.nodes)

    def _is_worth_opening(self, group: Group, total: int) -> bool:
        if group.bytes(self._sizes) < total * _WORTH_OPENING:
            return False
        if any(node in self._snapshot.index.tensors for node in group.nodes):
            return False
        has_layers = any(
            own_attributes(self._snapshot.object(n)).get("_modules") for n in group.nodes
        )
        is_only_weights = group.bytes(self._weights) == group.bytes(self._sizes)
        return has_layers or not is_only_weights or not self._has_modules(group) or not group.depth

    def _parts(self, group: Group) -> list[Group]:
        if group.depth >= _MOST_STEPS:
            return []
        parts: dict[str, Group] = {}
        for node in group.nodes:
            inside = self._members(node)
            merges = _repeats([each for each in inside if each.is_item], len(group.nodes))
            for member in inside:
                word = "[*]" if merges and member.is_item else member.word
                if word not in parts:
                    parts[word] = Group(group.path + word, depth=group.depth + 1)
                    parts[word].names.update(group.names)
                part, key = parts[word], member.slot.key
                part.nodes.append(id(member.value))
                part.is_registered |= member.registry in ("_parameters", "_buffers")
                if word == "[*]" and type(key) is str and not key.isdigit():
                    part.names[key] = None
        return list(parts.values())

    def _members(self, node: int) -> list[Member]:
        """Those that were attributed through this very object."""
        owner, parent = self._snapshot.object(node), self._attribution.parent
        found: dict[int, Member] = {}
        for member in members(owner):
            child = id(member.value)
            if not self._sizes.get(child):
                continue
            # A class's dict is between it and its attributes.
            if (
                parent[child] in (node, id(member.slot.container))
                or parent.get(parent[child]) == node
            ):
                found.setdefault(child, member)
        return list(found.values())

    def _what(self, group: Group) -> str:
        reader, objects = tensors.reader(), [self._snapshot.object(n) for n in group.nodes]
        kinds: Counter[str] = Counter()
        for node, value in zip(group.nodes, objects, strict=True):
            is_tensor = node in self._snapshot.index.tensors
            kinds[reader.summary(value) if is_tensor else class_name(type(value))] += 1
        if len(kinds) > 2:
            is_tensors = self._snapshot.index.tensors.issuperset(group.nodes)
            what = counted(len(objects), "tensor" if is_tensors else "object")
        else:
            what = listed([f"{n:,} × {kind}" if n > 1 else kind for kind, n in kinds.items()])
        return f"{what}, under {listed(list(group.names))}" if group.names else what


def _repeats(items: list[Member], owners: int) -> bool:
    """Whether these are many of a kind, and not a few things with a meaning each."""
    if any(each.word == "[…]" for each in items):
        return True
    if all(each.word.startswith(".") for each in items):  # a module's named layers
        return len(items) > _FEW and len({id(type(each.value)) for each in items}) == 1
    if items[0].registry:  # numbered layers
        return len(items) > 1 or owners > 1
    return len(items) > _FEW
