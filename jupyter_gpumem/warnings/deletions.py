"""What the user has just deleted, and who still holds it."""

import ast
import contextlib
import re
import weakref
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from ..errors import GpumemError
from ..holders.roots import Root, RootProvider
from ..interpreter.collector import first_use
from ..interpreter.objects import is_a, package_of
from ..interpreter.source import Source, is_method_call, last_name
from ..pytorch import runtime, tensors
from ..results.holders import PARAMETERS, Holders
from ..tracking.nearby_tensors import nearby_tensors

if TYPE_CHECKING:
    from ..holders.search import Search

_MAY_DELETE = re.compile(r"\bx?del\b|= *None\b|globals\(\)")
_MAGIC_LINE = re.compile(r"^([ \t]*)(?:%xdel\b(.*)|(?:[\w, ]+= *)?[%!].*)$", re.MULTILINE)
_RECENT_CELLS = 3
_MOST_NAMES, _MOST_STORAGES = 32, 24


@dataclass
class _Doomed:
    """A value that a cell was about to delete. Nothing here keeps it alive."""

    path: str
    node: int
    is_model: bool
    itself: Any = None  # a weak reference, for an object that is more than its tensors
    storages: dict[int, Any] = field(default_factory=dict)  # a StorageWeakRef for each block
    kept_in: dict[str, bool] = field(default_factory=dict)  # see `_keepers`

    @property
    def blocks(self) -> set[int]:
        return {address for address, each in self.storages.items() if not each.expired()}

    @property
    def lives(self) -> bool:
        return self.itself is not None and self.itself() is not None


class Deletions:
    """Those of the last few cells, until a call to `empty_cache()` has been judged by them."""

    def __init__(self, roots: RootProvider) -> None:
        self._roots = roots
        self._recent: deque[list[_Doomed]] = deque(maxlen=_RECENT_CELLS)

    def before_cell(self, source: str) -> None:
        found = []
        if _MAY_DELETE.search(source):
            code = _MAGIC_LINE.sub(lambda m: f"{m[1]}del {m[2]}" if m[2] else f"{m[1]}pass", source)
            tree = Source("", code).tree
            keepers = _keepers(tree)
            for path in islice(dict.fromkeys(_deleted_paths(tree)), _MOST_NAMES):
                found.append(self._watch(path, keepers.get(path, {})))
        self._recent.append(found)

    def take(self) -> "Survivors":
        """Those that are gone from their places, and may live on elsewhere."""
        doomed = [each for cell in self._recent for each in cell if self._has_gone(each)]
        self._recent.clear()
        return Survivors([each for each in doomed if each.lives or each.blocks or each.kept_in])

    def _has_gone(self, doomed: _Doomed) -> bool:
        """Its name may be in use again, for a new value."""
        value = self._value(doomed.path)
        if value is None:
            return True
        doomed.kept_in = {}  # they may have the new one
        return value is not doomed.itself() if doomed.itself else id(value) != doomed.node

    def _value(self, path: str) -> Any:
        if path.isidentifier() or not runtime.started():
            return self._roots.namespace.get(path)
        with first_use():
            from ..holders import targets

        if targets.start_of(path) not in self._roots.namespace:
            return None
        with contextlib.suppress(GpumemError), tensors.undisturbed():
            return targets.value_at(self._roots, path)
        return None

    def _watch(self, path: str, kept_in: dict[str, bool]) -> _Doomed:
        value = self._value(path)
        if value is None or not runtime.started():
            return _Doomed(path, 0, is_model=True, kept_in=kept_in)
        reader = tensors.reader()
        doomed = _Doomed(path, id(value), is_a(value, reader.module_type), kept_in=kept_in)
        if not is_a(value, reader.tensor_type):
            with contextlib.suppress(TypeError):
                doomed.itself = weakref.ref(value)
        with tensors.undisturbed():
            for tensor in islice(nearby_tensors(value), _MOST_STORAGES):
                storage = reader.gpu_storage(tensor)
                # Nobody expects a view to take its base with it.
                if storage is None or reader.base(tensor) is not None or not reader.weak_reference:
                    continue
                # A parked one has no address. In older PyTorch, a reference would keep its copy.
                if address := reader.address(storage):
                    doomed.storages[address] = reader.weak_reference(storage)
        return doomed


class Survivors:
    """The deleted values that may still be on a card."""

    def __init__(self, doomed: list[_Doomed]) -> None:
        self._doomed = doomed

    def __bool__(self) -> bool:
        return bool(self._doomed)

    def marked_in(self, search: "Search") -> Holders:
        """All holders, with those of these values marked as that."""
        deleted: dict[str, str] = {}
        for doomed in self._doomed:
            for root in self._roots_keeping(doomed, search):
                deleted.setdefault(root.label, doomed.path)
        found = search.holders()
        holders = [
            replace(each, deleted=deleted[each._root], _just_deleted=True)
            if each._root in deleted
            else each
            for each in found.holders
        ]
        return replace(found, holders=tuple(holders))

    def _roots_keeping(self, doomed: _Doomed, search: "Search") -> Iterator[Root]:
        snapshot, attribution = search.snapshot, search.attribution
        is_alive = doomed.lives and doomed.node in snapshot.graph.parents
        above = snapshot.graph.roots_above([doomed.node]) if is_alive else []
        for share in attribution.shares:
            if not share.blocks or share.root.label == doomed.path:
                continue
            root, is_model = share.root, snapshot.is_module(snapshot.node_of(share.root))
            roles = {
                attribution.role[share.blocks[at]] for at in doomed.blocks & share.blocks.keys()
            }
            # Nor does anybody expect a model's weights to go with its `state_dict()`.
            is_the_model = is_model and PARAMETERS in roles and not doomed.is_model
            if root in above or (roles and not is_the_model):
                yield root
            elif root.is_nameable and root.label in doomed.kept_in:
                has_weights = any(attribution.role[n] == PARAMETERS for n in share.blocks.values())
                package = package_of(type(snapshot.object(snapshot.node_of(root))))
                is_a_librarys = package != "__main__"
                if doomed.kept_in[root.label] or (has_weights and is_a_librarys and not is_model):
                    yield root


def _deleted_paths(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        is_blanking = isinstance(node, ast.Assign) and ast.unparse(node.value) == "None"
        if isinstance(node, ast.Delete) or (isinstance(node, ast.Assign) and is_blanking):
            for target in node.targets:
                yield from map(ast.unparse, getattr(target, "elts", [target]))
    if "globals" in {each.id for each in ast.walk(tree) if isinstance(each, ast.Name)}:
        strings = [each.value for each in ast.walk(tree) if isinstance(each, ast.Constant)]
        yield from (each for each in strings if isinstance(each, str) and each.isidentifier())


def _keepers(tree: ast.Module) -> dict[str, dict[str, bool]]:
    """For each name, the variables that this same cell gives its value to. Such a value cannot be
    watched beforehand. True for a variable that gets nothing else, and False where the value is
    an argument, as of an optimizer or a trainer."""
    mentions = Counter(each.id for each in ast.walk(tree) if isinstance(each, ast.Name))
    found: dict[str, dict[str, bool]] = {}
    for node in ast.walk(tree):
        if is_method_call(node, "append") and isinstance(node.func, ast.Attribute):
            keeper, parts, most = last_name(node.func.value), node.args, 2  # with its making
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            for part in (*node.value.args, *(each.value for each in node.value.keywords)):
                if is_method_call(part, "parameters") and isinstance(part.func, ast.Attribute):
                    part = part.func.value
                if isinstance(part, ast.Name):
                    found.setdefault(part.id, {})[last_name(node.targets[0])] = False
            continue
        elif isinstance(node, ast.Assign):
            parts = getattr(node.value, "elts", getattr(node.value, "values", [node.value]))
            keeper, most = last_name(node.targets[0]), 1
        else:
            continue
        if len(parts) == 1 and isinstance(parts[0], ast.Name) and mentions[keeper] <= most:
            found.setdefault(parts[0].id, {})[keeper] = True
    return found
