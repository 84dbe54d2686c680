"""What the user has just deleted, and who still holds it."""

import ast
import contextlib
import re
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from ...errors import GpumemError
from ...heap import targets
from ...heap.holders import Search
from ...heap.roots import Root, RootProvider
from ...interpreter.objects import is_a
from ...pytorch import runtime, tensors
from ...results.holders import PARAMETERS, Holders
from ...tracking.nearby_tensors import nearby_tensors
from ..code.liveness import is_adding_call
from ..code.source import Source, last_name

_MAY_DELETE = re.compile(r"\bx?del\b|= *None\b|globals\(\)")
_MAGIC_LINE = re.compile(r"^([ \t]*)(?:%xdel\b(.*)|[%!].*)$", re.MULTILINE)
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
            for path in islice(dict.fromkeys(_deleted_paths(tree)), _MOST_NAMES):
                found.append(self._watch(path, _keepers(tree, path)))
        self._recent.append(found)

    def take(self) -> "Survivors":
        """Those that are gone from their places, and may live on elsewhere."""
        doomed = [each for cell in self._recent for each in cell if self._value(each.path) is None]
        self._recent.clear()
        return Survivors([each for each in doomed if each.lives or each.blocks or each.kept_in])

    def _value(self, path: str) -> Any:
        if path.isidentifier() or not runtime.started():
            return self._roots.namespace.get(path)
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
                if storage is not None and reader.base(tensor) is None and reader.weak_reference:
                    doomed.storages[reader.address(storage)] = reader.weak_reference(storage)
        return doomed


class Survivors:
    """The deleted values that may still be on a card."""

    def __init__(self, doomed: list[_Doomed]) -> None:
        self._doomed = doomed

    def __bool__(self) -> bool:
        return bool(self._doomed)

    def marked_in(self, search: Search) -> Holders:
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

    def _roots_keeping(self, doomed: _Doomed, search: Search) -> Iterator[Root]:
        snapshot, attribution = search.snapshot, search.attribution
        is_alive = doomed.lives and doomed.node in snapshot.graph.parents
        above = snapshot.graph.roots_above([doomed.node]) if is_alive else []
        for share in attribution.shares:
            if not share.blocks:
                continue
            root, is_model = share.root, snapshot.is_module(snapshot.node_of(share.root))
            roles = {
                attribution.role[share.blocks[at]] for at in doomed.blocks & share.blocks.keys()
            }
            # Nor does anybody expect a model's weights to go with its `state_dict()`.
            if root in above or (
                roles and (doomed.is_model or not is_model or PARAMETERS not in roles)
            ):
                yield root
            elif root.is_nameable and root.label in doomed.kept_in:
                has_weights = any(attribution.role[n] == PARAMETERS for n in share.blocks.values())
                if doomed.kept_in[root.label] or (has_weights and not is_model):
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


def _keepers(tree: ast.Module, name: str) -> dict[str, bool]:
    """The variables that this same cell gives the value to, which cannot be watched beforehand.
    True where they surely keep it, and False where it is only an argument, as to an optimizer."""
    found: dict[str, bool] = {}
    statements = [each for each in ast.walk(tree) if isinstance(each, ast.Assign | ast.Expr)]
    for statement in sorted(statements, key=lambda each: (each.lineno, each.col_offset)):
        value = statement.value
        if isinstance(statement, ast.Expr):
            if is_adding_call(value, ("append",)) and name in _direct_parts(value):
                found[last_name(getattr(value.func, "value", value))] = True
            continue
        target = statement.targets[0]
        if isinstance(target, ast.Name):
            found.pop(target.id, None)
        if name in _direct_parts(value):
            found[last_name(target)] = not isinstance(value, ast.Call)
    return found


def _direct_parts(value: ast.expr) -> list[str]:
    parts = [value, *getattr(value, "elts", ()), *getattr(value, "values", ())]
    if isinstance(value, ast.Call):
        parts = [*value.args, *(each.value for each in value.keywords)]
    return [ast.unparse(each).removesuffix(".parameters()") for each in parts]
