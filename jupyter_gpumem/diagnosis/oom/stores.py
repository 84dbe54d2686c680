"""Find the expressions whose values go into a container, and check them against its items."""

import ast
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...interpreter.objects import MISSING, is_a, items_of, own_attributes
from ...interpreter.source import Source, called_name, identifier, words_in
from ...pytorch import tensors
from ..code import edits
from ..code.edits import Splice
from ..code.flow import Site, is_for_its_effect
from .growth_record import Grown, names_upwards
from .evidence import Scene

_MOST_LISTS = 8
_GIVE_SEVERAL = ("split", "chunk", "unbind")


class _Stored(NamedTuple):
    node: ast.expr
    is_one_item: bool  # The container gets the value as it is.


def stored_in(grown: Grown) -> list[Site]:
    """It is empty unless each of the container's lists has some."""
    found: list[Site] = []
    for node in grown.lists[:_MOST_LISTS] or [grown.node]:
        sites = next(filter(None, _by_each_name(grown.scene, node)), None)
        if sites is None:
            return []
        found += sites
    return list(dict.fromkeys(found))


def with_calls(sites: list[Site], calls: str) -> list[Splice]:
    splices = []
    for source, node in sites:
        is_detached = isinstance(node, ast.Call) and called_name(node) == "detach"
        if isinstance(node, ast.expr):
            splices += edits.add_calls(source, node, ".cpu()" if is_detached else calls)
    return splices


def is_a_gpu_tensor(value: Any) -> bool:
    reader = tensors.reader()
    return is_a(value, reader.tensor_type) and reader.card(value) is not None


def also_takes_numbers(scene: Scene, node: int, site: Site) -> bool:
    """A method serves every instance of its class, and another one may be given plain numbers."""
    if not any(isinstance(outer, ast.ClassDef) for outer in site.source.around(site.node)):
        return False
    parent = scene.search.attribution.parent.get(node, 0)
    for owner in (scene.snapshot.object(parent), scene.parent_of(parent)):
        names = [name for name, value in own_attributes(owner).items() if id(value) == node]
        everything = scene.snapshot.index.objects.values() if names else ()
        twins = [own_attributes(each) for each in everything if type(each) is type(owner)]
        for value in (twin.get(name) for twin in twins for name in names):
            if any(is_a(last, float) for last in items_of(value)[-1:] or [value]):
                return True
    return False


def _by_each_name(scene: Scene, node: int) -> Iterator[list[Site]]:
    """By the container's own name first, and then by that of each object which has it."""
    items = items_of(scene.snapshot.object(node))
    for names in names_upwards(scene, node):
        sites: list[Site] = []
        for source, mention in scene.stack.flow.mentions_of(names):
            for stored in _put_in(scene, source, mention):
                sites += _tensors_in(scene, source, stored, items)
        if not any(also_takes_numbers(scene, node, site) for site in sites):
            yield sites


def _put_in(scene: Scene, source: Source, mention: ast.AST) -> Iterator[_Stored]:
    parent, statement = source.parents[mention], source.statement_of(mention)
    if isinstance(parent, ast.Subscript) and parent.value is mention and identifier(parent):
        return  # That is one key's own value, which has the key as its name.
    if isinstance(statement, ast.Assign) and statement.targets == [parent]:
        yield _Stored(statement.value, isinstance(parent, ast.Subscript))
    elif isinstance(statement, ast.AugAssign) and statement.target is mention:
        yield from _elements(statement.value)
    elif isinstance(statement, ast.Assign) and statement.targets == [mention]:
        if identifier(mention) in words_in(statement.value):
            yield from _elements(statement.value)
    else:
        calls = [outer for outer in source.around(mention) if isinstance(outer, ast.Call)]
        for call in [call for call in calls if is_for_its_effect(source, call)][:1]:
            if _is_the_receiver(source, mention, call):
                yield from _arguments(scene, call, mention)


def _elements(value: ast.expr) -> Iterator[_Stored]:
    """Those of `outs + [y]` or `[*outs, y]`."""
    for part in (value.left, value.right) if isinstance(value, ast.BinOp) else (value,):
        for element in getattr(part, "elts", ()):
            if not isinstance(element, ast.Starred):
                yield _Stored(element, True)


def _is_the_receiver(source: Source, mention: ast.AST, call: ast.Call) -> bool:
    """In `self.losses.append(x)`, the receiver is `losses` and not `self`."""
    parent = source.parents[mention]
    if parent is call:
        return mention in call.args[:1]
    if isinstance(parent, ast.Attribute) and parent is not call.func:
        return parent.attr in ("setdefault", "get")
    return mention in ast.walk(call.func)


def _arguments(scene: Scene, call: ast.Call, mention: ast.AST) -> Iterator[_Stored]:
    given = [argument for argument in call.args if argument is not mention]
    if scene.stack.flow.is_users_function(called_name(call)):
        yield from (_Stored(argument, False) for argument in given)
    elif called_name(call) not in ("extend", "update"):
        yield from (_Stored(argument, True) for argument in given[-1:])
    elif given:
        yield from list(_elements(given[-1])) or [_Stored(given[-1], False)]


def _tensors_in(scene: Scene, source: Source, stored: _Stored, items: list[Any]) -> Iterator[Site]:
    """The parts of a stored expression that are known to be tensors on the GPU."""
    node, site = stored.node, Site(source, stored.node)
    are_tensors = bool(items) and all(map(is_a_gpu_tensor, items))
    value = scene.stack.value_of(site)
    if value is not MISSING:
        latest = scene.graph.below(map(id, items[-2:]), avoid=scene.graph.autograd_nodes)
        is_stored = id(value) in latest or (stored.is_one_item and are_tensors) or not items
        if is_stored and is_a_gpu_tensor(value):
            yield site
    elif isinstance(node, ast.Tuple | ast.List | ast.Dict):
        parts = node.values if isinstance(node, ast.Dict) else node.elts
        rows = [items_of(item) for item in items]
        if stored.is_one_item and all(len(row) == len(parts) for row in rows):
            for part, column in zip(parts, zip(*rows, strict=True), strict=False):
                yield from _tensors_in(scene, source, _Stored(part, True), list(column))
    elif are_tensors and not isinstance(node, ast.Starred | ast.Constant):
        is_a_tensor = stored.is_one_item or _is_extended_by_rows(scene, site, items)
        yield from [site] if is_a_tensor else []


def _is_extended_by_rows(scene: Scene, site: Site, items: list[Any]) -> bool:
    """`extend` takes a tensor's rows, each of which is a view."""
    source, node = site
    call = source.parents[node]
    if not isinstance(call, ast.Call) or called_name(call) != "extend":
        return False
    is_one_value = isinstance(node, ast.Call) and called_name(node) not in (*_GIVE_SEVERAL, "list")
    return is_one_value and all(id(item) in scene.snapshot.index.base_of for item in items)
