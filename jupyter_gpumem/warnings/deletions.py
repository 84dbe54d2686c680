"""Find what still holds the values that the last few cells have deleted.

`Origins` knows only the first variable of each block. A warning must also cover an alias, a path
such as `runs['a']`, and a value that one cell both made and deleted, so this reads the statements.
"""

import ast
import contextlib
import re
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from ..errors import GpumemError
from ..holders.roots import Root, RootProvider
from ..interpreter.collector import first_use
from ..interpreter.objects import is_a, package_of
from ..interpreter.source import Source, is_method_call, last_name
from ..pytorch import runtime, tensors
from ..results.holders import PARAMETERS, Holders
from ..tracking import origins
from ..tracking.nearby_tensors import nearby_tensors

if TYPE_CHECKING:
    from ..holders.attribution import Share
    from ..holders.search import Search

_XDEL_LINE = re.compile(r"^([ \t]*)%xdel\b(?=.)", re.MULTILINE)
_MAGIC_LINE = re.compile(r"^([ \t]*)(?:[\w, ]+= *)?[%!].*$", re.MULTILINE)
_RECENT_CELLS = 3
_MOST_PATHS_PER_CELL = 32
_MOST_TENSORS_PER_PATH = 24


class _Receipt(Enum):
    """How a variable received a value in the cell that deleted the value."""

    AS_ITS_ONLY_CONTENT = auto()  # An example is `kept = [x]`.
    AS_AN_ARGUMENT = auto()  # An example is `optimizer = Adam(model.parameters())`.


@dataclass
class Deletion:
    """A value that a cell was about to delete. Nothing here keeps it alive."""

    path: str
    # A value that the same cell makes cannot be watched beforehand. These variables may hold it.
    receivers: dict[str, _Receipt]
    value_id: int = 0
    may_be_a_model: bool = True
    reference: Any = None  # This is a weak reference, for a value that is not itself a tensor.
    storages: dict[int, origins.WatchedStorage] = field(default_factory=dict)

    @property
    def live_blocks(self) -> set[int]:
        return {address for address, storage in self.storages.items() if not storage.is_freed}

    @property
    def is_alive(self) -> bool:
        return self.reference is not None and self.reference() is not None

    def is_of(self, value: object) -> bool:
        if self.reference is not None:
            return value is self.reference()
        return id(value) == self.value_id


class Deletions:
    """Keeps the deletions of the last few cells, until a call to `empty_cache()` takes them."""

    def __init__(self, roots: RootProvider) -> None:
        self._roots = roots
        self._by_cell: deque[list[Deletion]] = deque(maxlen=_RECENT_CELLS)

    def before_cell(self, source: str) -> None:
        deletions = []
        if origins.may_delete(source):
            tree = _parse_cell(source)
            receivers = _receivers_by_name(tree)
            for path in islice(dict.fromkeys(_deleted_paths(tree)), _MOST_PATHS_PER_CELL):
                deletions.append(self._watch(path, receivers.get(path, {})))
        self._by_cell.append(deletions)

    def take_survivors(self) -> list[Deletion]:
        """Forget all deletions, and return those whose values may live on somewhere else."""
        survivors = []
        for deletion in chain.from_iterable(self._by_cell):
            if not self._has_happened(deletion):
                continue
            if deletion.is_alive or deletion.live_blocks or deletion.receivers:
                survivors.append(deletion)
        self._by_cell.clear()
        return survivors

    def _has_happened(self, deletion: Deletion) -> bool:
        value = self._value_at(deletion.path)
        if value is None:
            return True
        # The name is in use again, so the receivers may have been given its new value.
        deletion.receivers = {}
        return not deletion.is_of(value)

    def _value_at(self, path: str) -> Any:
        if path.isidentifier() or not runtime.started():
            return self._roots.namespace.get(path)
        with first_use():
            from ..holders import targets

        if targets.start_of(path) not in self._roots.namespace:
            return None
        with contextlib.suppress(GpumemError), tensors.undisturbed():
            return targets.value_at(self._roots, path)
        return None

    def _watch(self, path: str, receivers: dict[str, _Receipt]) -> Deletion:
        value = self._value_at(path)
        if value is None or not runtime.started():
            return Deletion(path, receivers)
        reader = tensors.reader()
        deletion = Deletion(path, receivers, id(value), is_a(value, reader.module_type))
        if not is_a(value, reader.tensor_type):
            with contextlib.suppress(TypeError):
                deletion.reference = weakref.ref(value)
        with tensors.undisturbed():
            for tensor in islice(nearby_tensors(value), _MOST_TENSORS_PER_PATH):
                address = origins.block_of(tensor)
                # Nobody expects that deleting a view frees its base.
                if address and reader.base(tensor) is None:
                    deletion.storages[address] = origins.WatchedStorage(tensor)
        return deletion


def marked_holders(search: "Search", deletions: list[Deletion]) -> Holders:
    """Find all holders, and mark those that still hold one of the deleted values."""
    deleted_path_by_root: dict[str, str] = {}
    for deletion in deletions:
        for root in _roots_holding(deletion, search):
            deleted_path_by_root.setdefault(root.label, deletion.path)
    found = search.holders()
    holders = []
    for holder in found.holders:
        if holder._root in deleted_path_by_root:
            holder = replace(holder, deleted=deleted_path_by_root[holder._root], _just_deleted=True)
        holders.append(holder)
    return replace(found, holders=tuple(holders))


def _roots_holding(deletion: Deletion, search: "Search") -> Iterator[Root]:
    graph = search.snapshot.graph
    referrers = []
    if deletion.is_alive and deletion.value_id in graph.parents:
        referrers = list(graph.roots_above([deletion.value_id]))
    for share in search.attribution.shares:
        if not share.blocks or share.root.label == deletion.path:
            continue
        if (
            share.root in referrers
            or _holds_its_blocks(share, deletion, search)
            or _has_received_it(share, deletion, search)
        ):
            yield share.root


def _holds_its_blocks(share: "Share", deletion: Deletion, search: "Search") -> bool:
    roles = set()
    for address in deletion.live_blocks & share.blocks.keys():
        roles.add(search.attribution.role[share.blocks[address]])
    if PARAMETERS in roles and _is_a_model(share.root, search) and not deletion.may_be_a_model:
        return False  # Nobody expects that deleting a `state_dict()` frees the model's weights.
    return bool(roles)


def _has_received_it(share: "Share", deletion: Deletion, search: "Search") -> bool:
    root = share.root
    if not root.is_nameable or root.label not in deletion.receivers:
        return False
    if deletion.receivers[root.label] is _Receipt.AS_ITS_ONLY_CONTENT:
        return True
    # We assume that an argument was kept only by a library's object that has weights but is not
    # itself a model. Optimizers and trainers are like that.
    snapshot = search.snapshot
    package = package_of(type(snapshot.object(snapshot.node_of(root))))
    if package == "__main__" or _is_a_model(root, search):
        return False
    return any(search.attribution.role[node] == PARAMETERS for node in share.blocks.values())


def _is_a_model(root: Root, search: "Search") -> bool:
    return search.snapshot.is_module(search.snapshot.node_of(root))


def _parse_cell(source: str) -> ast.Module:
    """Read `%xdel` as `del`, and skip every other magic and shell command."""
    code = _XDEL_LINE.sub(r"\1del ", source)
    code = _MAGIC_LINE.sub(r"\1pass", code)
    return Source("", code).tree


def _deleted_paths(tree: ast.Module) -> Iterator[str]:
    strings = []
    uses_globals = False
    for node in ast.walk(tree):
        match node:
            case ast.Delete(targets) | ast.Assign(targets, ast.Constant(None)):
                for target in targets:
                    yield from map(ast.unparse, _items_of(target))
            case ast.Name("globals"):
                uses_globals = True
            case ast.Constant(str(text)) if text.isidentifier():
                strings.append(text)
    if uses_globals:  # Then any string may name a variable, as in `globals().pop("model")`.
        yield from strings


def _receivers_by_name(tree: ast.Module) -> dict[str, dict[str, _Receipt]]:
    """For each name in a cell, find the variables that the cell gives its value to."""
    mentions = Counter(node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
    receivers: defaultdict[str, dict[str, _Receipt]] = defaultdict(dict)
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(container, "append"), [ast.Name(name)]):
                receiver = last_name(container)
                if mentions[receiver] <= 2:  # The other mention makes the list.
                    receivers[name][receiver] = _Receipt.AS_ITS_ONLY_CONTENT
            case ast.Assign([target, *_], ast.Call() as call):
                for name in _names_passed_to(call):
                    receivers[name][last_name(target)] = _Receipt.AS_AN_ARGUMENT
            case ast.Assign([target, *_], value):
                receiver = last_name(target)
                items = _items_of(value)
                if len(items) == 1 and isinstance(items[0], ast.Name) and mentions[receiver] <= 1:
                    receivers[items[0].id][receiver] = _Receipt.AS_ITS_ONLY_CONTENT
    return receivers


def _names_passed_to(call: ast.Call) -> Iterator[str]:
    """`model.parameters()` counts as passing `model`."""
    keyword_values = [keyword.value for keyword in call.keywords]
    for argument in call.args + keyword_values:
        if is_method_call(argument, "parameters") and isinstance(argument.func, ast.Attribute):
            argument = argument.func.value
        if isinstance(argument, ast.Name):
            yield argument.id


def _items_of(node: ast.expr) -> list[ast.expr]:
    """List the items of a literal container. Any other expression is its own only item."""
    if isinstance(node, ast.List | ast.Tuple | ast.Set):
        return node.elts
    if isinstance(node, ast.Dict):
        return node.values
    return [node]
