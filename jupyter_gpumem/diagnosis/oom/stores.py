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
from .evidence import Evidence
from .growth_record import Growth, names_upwards

_MOST_LISTS = 8
_GIVE_SEVERAL = ("split", "chunk", "unbind", "list")


class _Stored(NamedTuple):
    node: ast.expr
    is_one_item: bool  # The container gets the value as it is.


def stored_in(growth: Growth) -> list[Site]:
    """Find the tensors that the code stores. There are none unless every list has some."""
    sites: list[Site] = []
    for node in growth.lists[:_MOST_LISTS] or [growth.node]:
        own_sites = _stored_in_one(growth.evidence, node)
        if not own_sites:
            return []
        sites += own_sites
    return list(dict.fromkeys(sites))


def with_calls(sites: list[Site], calls: str) -> list[Splice]:
    splices = []
    for source, node in sites:
        if isinstance(node, ast.Call) and called_name(node) == "detach":
            splices += edits.add_calls(source, node, ".cpu()")
        elif isinstance(node, ast.expr):
            splices += edits.add_calls(source, node, calls)
    return splices


def is_a_gpu_tensor(value: Any) -> bool:
    reader = tensors.reader()
    return is_a(value, reader.tensor_type) and reader.card(value) is not None


def also_takes_numbers(evidence: Evidence, node: int, site: Site) -> bool:
    """A method serves every instance of its class, and another one may be given plain numbers."""
    if not any(isinstance(outer, ast.ClassDef) for outer in site.source.around(site.node)):
        return False
    parent = evidence.search.attribution.parent.get(node, 0)
    # The parent is either the instance or its `__dict__`.
    for owner in (evidence.snapshot.object(parent), evidence.parent_of(parent)):
        for name, value in list(own_attributes(owner).items()):
            if id(value) == node and _any_instance_has_a_float(evidence, type(owner), name):
                return True
    return False


def _any_instance_has_a_float(evidence: Evidence, cls: type, attribute: str) -> bool:
    objects = evidence.snapshot.index.objects.values()
    for instance in [candidate for candidate in objects if type(candidate) is cls]:
        value = own_attributes(instance).get(attribute)
        items = items_of(value) or [value]
        if is_a(items[-1], float):
            return True
    return False


def _stored_in_one(evidence: Evidence, node: int) -> list[Site]:
    """Try the container's own names first, and then those of each object that has it."""
    items = items_of(evidence.snapshot.object(node))
    for names in names_upwards(evidence, node):
        sites: list[Site] = []
        for source, mention in evidence.stack.flow.mentions_of(names):
            for stored in _put_in(evidence, source, mention):
                sites += _gpu_tensors_in(evidence, source, stored, items)
        if sites and not any(also_takes_numbers(evidence, node, site) for site in sites):
            return sites
    return []


def _put_in(evidence: Evidence, source: Source, mention: ast.AST) -> list[_Stored]:
    """Find what the statement around this mention of a container puts into it."""
    parent = source.parents[mention]
    statement = source.statement_of(mention)
    if isinstance(parent, ast.Subscript) and parent.value is mention and identifier(parent):
        return []  # `logs["loss"]` is a container of its own, which has the key as its name.
    if isinstance(statement, ast.Assign) and statement.targets == [parent]:
        return [_Stored(statement.value, isinstance(parent, ast.Subscript))]
    if isinstance(statement, ast.AugAssign) and statement.target is mention:
        return _elements(statement.value)
    if isinstance(statement, ast.Assign) and statement.targets == [mention]:
        if identifier(mention) in words_in(statement.value):
            return _elements(statement.value)
        return []
    for call in source.around(mention):
        if isinstance(call, ast.Call) and is_for_its_effect(source, call):
            if _is_the_receiver(source, mention, call):
                return _arguments(evidence, call, mention)
            break
    return []


def _elements(value: ast.expr) -> list[_Stored]:
    """Find the `y` in `outs + [y]` or `[*outs, y]`."""
    parts = [value]
    if isinstance(value, ast.BinOp):
        parts = [value.left, value.right]
    elements = []
    for part in parts:
        for element in getattr(part, "elts", ()):
            if not isinstance(element, ast.Starred):
                elements.append(_Stored(element, is_one_item=True))
    return elements


def _is_the_receiver(source: Source, mention: ast.AST, call: ast.Call) -> bool:
    """In `self.losses.append(x)`, the receiver is `losses` and not `self`."""
    parent = source.parents[mention]
    if parent is call:
        return mention in call.args[:1]
    if isinstance(parent, ast.Attribute) and parent is not call.func:
        return parent.attr in ("setdefault", "get")
    return mention in ast.walk(call.func)


def _arguments(evidence: Evidence, call: ast.Call, mention: ast.AST) -> list[_Stored]:
    arguments = []
    for argument in call.args:
        if argument is not mention:
            arguments.append(argument)
    if evidence.stack.flow.functions_named(called_name(call)):
        return [_Stored(argument, is_one_item=False) for argument in arguments]
    if not arguments:
        return []
    if called_name(call) in ("extend", "update"):
        return _elements(arguments[-1]) or [_Stored(arguments[-1], is_one_item=False)]
    return [_Stored(arguments[-1], is_one_item=True)]


def _gpu_tensors_in(
    evidence: Evidence, source: Source, stored: _Stored, items: list[Any]
) -> Iterator[Site]:
    """Yield the parts of a stored expression that are known to be tensors on the GPU."""
    node = stored.node
    site = Site(source, node)
    are_tensors = bool(items) and all(map(is_a_gpu_tensor, items))
    value = evidence.stack.value_of(site)
    if value is not MISSING:
        latest = evidence.graph.below(map(id, items[-2:]), avoid=evidence.graph.autograd_nodes)
        is_stored = id(value) in latest or (stored.is_one_item and are_tensors) or not items
        if is_stored and is_a_gpu_tensor(value):
            yield site
    elif isinstance(node, ast.Tuple | ast.List | ast.Dict):
        if stored.is_one_item:
            parts = node.values if isinstance(node, ast.Dict) else node.elts
            yield from _gpu_tensors_in_a_row(evidence, source, parts, items)
    elif are_tensors and not isinstance(node, ast.Starred | ast.Constant):
        is_one_tensor = stored.is_one_item or _is_extended_by_rows(evidence, site, items)
        if is_one_tensor:
            yield site


def _gpu_tensors_in_a_row(
    evidence: Evidence, source: Source, parts: list[ast.expr], items: list[Any]
) -> Iterator[Site]:
    """Check each part of a stored tuple or dict against that column of the items."""
    rows = list(map(items_of, items))
    if set(map(len, rows)) != {len(parts)}:
        return
    for part, column in zip(parts, zip(*rows, strict=True), strict=True):
        yield from _gpu_tensors_in(evidence, source, _Stored(part, is_one_item=True), list(column))


def _is_extended_by_rows(evidence: Evidence, site: Site, items: list[Any]) -> bool:
    """Whether `extend` has taken the rows of one tensor, each of which is a view."""
    source, node = site
    call = source.parents[node]
    if not isinstance(call, ast.Call) or called_name(call) != "extend":
        return False
    if not isinstance(node, ast.Call) or called_name(node) in _GIVE_SEVERAL:
        return False
    return all(id(item) in evidence.snapshot.index.base_of for item in items)
