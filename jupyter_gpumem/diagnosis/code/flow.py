"""Follow a value through the user's code, so that no edit changes what a later statement needs."""

import ast
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from ...interpreter.source import Function, Source, called_name, identifier, last_name, words_in
from .liveness import locals_of

ASKS_FOR_GRADIENTS = frozenset(
    ("backward", "manual_backward", "grad", "autograd", "jacobian", "jacrev", "hessian", "vjp")
)
_GIVES_NO_TENSOR = frozenset(
    ("item", "tolist", "numpy", "len", "int", "print", "shape", "size", "dtype", "clear")
)
_ENDS_THE_GRAPH = _GIVES_NO_TENSOR | {"detach", "data", "argmax"}
_WORKS_ON_ANY_DEVICE = _GIVES_NO_TENSOR | {"cpu", "cuda", "load_state_dict", "save"}
_GIVES_NO_GPU_TENSOR = _GIVES_NO_TENSOR | {"cpu"}
_NODES_WITH_A_TARGET = (ast.AugAssign, ast.AnnAssign, ast.NamedExpr, ast.For, ast.comprehension)
_COLLECTS = ("append", "extend", "insert", "add", "put", "appendleft", "update", "setdefault")


class Site(NamedTuple):
    """A node of the syntax tree, with its cell or file."""

    source: Source
    node: ast.AST


class Variable(NamedTuple):
    scope: Function | None  # Globals and attributes have no scope.
    name: str  # An attribute's name starts with a dot.


class _Use(NamedTuple):
    """A value gets into `node` by way of its child `part`."""

    source: Source
    node: ast.AST
    part: ast.AST


class Flow:
    """Follows names and not objects, so it may find a use that never happens."""

    def __init__(self, bodies: Iterable[Site]) -> None:
        self.sites = sites_in(bodies)
        self.words = {identifier(node) for _, node in self.sites} - {""}
        self._locals_of = cache(locals_of)
        self._functions: dict[str, list[Function]] = {}
        self._reads: dict[Variable, list[Site]] = {}
        for source, node in self.sites:
            if isinstance(node, Function):
                self._functions.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
                self._reads.setdefault(self.variable(source, node), []).append(Site(source, node))

    def variable(self, source: Source, node: ast.expr) -> Variable:
        """Return the variable or attribute that an expression such as `logs.get(k)[0]` is in."""
        while isinstance(node, ast.Subscript | ast.Starred | ast.Call):
            node = node.func if isinstance(node, ast.Call) else node.value
            if isinstance(node, ast.Attribute) and node.attr in ("get", "setdefault"):
                node = node.value
        if not isinstance(node, ast.Name):
            return Variable(None, f".{last_name(node)}")
        for outer in source.around(node):
            if isinstance(outer, Function) and node.id in self._locals_of(outer):
                return Variable(outer, node.id)
        return Variable(None, node.id)

    def mentions_of(self, names: Container[str]) -> list[Site]:
        mentions = []
        for site in self.sites:
            if identifier(site.node) in names:
                mentions.append(site)
        return mentions

    def functions_named(self, name: str) -> list[Function]:
        return self._functions.get(name, [])

    def words_behind(self, node: ast.AST) -> set[str]:
        """Return the names in this code, and in all the user's functions that it may call."""
        words = set()
        pending = words_in(node) | {"forward", "__call__"}
        while pending:
            word = pending.pop()
            words.add(word)
            for function in self.functions_named(word):
                pending |= words_in(function) - words
        return words

    def backward_passes(self, starts: Iterable[Site], library_trains: bool) -> list[Site]:
        """Find where these values are differentiated. A library may do it to a returned value."""
        passes = []
        for source, node, _ in self._uses(starts, _ENDS_THE_GRAPH):
            is_explicit = isinstance(node, ast.Call) and called_name(node) in ASKS_FOR_GRADIENTS
            if is_explicit or (library_trains and self._returns_to_a_library(source, node)):
                passes.append(Site(source, node))
        return passes

    def meets_gpu_tensor(self, starts: Iterable[Site], is_on_gpu: Callable[[Site], bool]) -> bool:
        """Whether these values, once on the CPU, could be used together with a GPU tensor."""
        uses = list(self._uses(starts, _WORKS_ON_ANY_DEVICE))
        moved: set[ast.AST] = set()
        for use in uses:
            moved.update((use.node, use.part))
        for use in uses:
            if self._is_a_returned_value(use):
                continue
            if self._returns_to_a_library(use.source, use.node):
                return True
            for operand in _other_operands(use, moved):
                if is_on_gpu(Site(use.source, operand)):
                    return True
        return False

    def _is_a_returned_value(self, use: _Use) -> bool:
        """Whether the value is what this call of the user's function returns."""
        if not isinstance(use.node, ast.Call) or use.part is not use.node.func:
            return False
        return identifier(use.part) in self._functions

    def _uses(self, starts: Iterable[Site], ends: Container[str]) -> Iterator[_Use]:
        """Yield all that the values become a part of, until an operation in `ends` takes them."""
        pending = []
        for site in starts:
            if not is_a_target(site.node):
                pending.append(site)
        followed: set[Variable] = set()
        while pending:
            source, part = pending.pop()
            for node in source.around(part):
                if _operation(node) in ends or isinstance(node, ast.Lambda):
                    break
                use = _Use(source, node, part)
                yield use
                for variable in set(self._variables_that_get(use)) - followed:
                    followed.add(variable)
                    pending += self._reads.get(variable, ())
                if isinstance(node, ast.stmt):
                    break
                part = node

    def _variables_that_get(self, use: _Use) -> Iterator[Variable]:
        source, node, part = use
        targets: list[ast.expr] = []
        if isinstance(node, ast.Assign):
            targets = node.targets
        elif isinstance(node, _NODES_WITH_A_TARGET):
            targets = [node.target]
        elif isinstance(node, ast.Call) and part is not node.func:
            targets = _containers_filled_by(source, node)
            for function in self.functions_named(called_name(node)):
                for name in _parameters_that_may_get(function, node, part):
                    yield Variable(function, name)
        elif isinstance(node, ast.Return | ast.Yield):
            yield from _names_of_the_function(source, node)
        for target in targets:
            for element in unpacked(target):
                yield self.variable(source, element)

    def _returns_to_a_library(self, source: Source, node: ast.AST) -> bool:
        """Whether this is a `return` in a function that the user's own code never calls."""
        if not isinstance(node, ast.Return):
            return False
        names = _names_of_the_function(source, node)
        return bool(names) and self._reads.keys().isdisjoint(names)


def sites_in(bodies: Iterable[Site]) -> list[Site]:
    """Return every node of these bodies, once."""
    sites = []
    for source, body in bodies:
        for node in ast.walk(body):
            sites.append(Site(source, node))
    return list(dict.fromkeys(sites))


def calls_in(code: ast.AST) -> list[ast.Call]:
    calls = []
    for node in ast.walk(code):
        if isinstance(node, ast.Call):
            calls.append(node)
    return calls


def is_a_target(node: ast.AST) -> bool:
    """Whether the node is assigned to."""
    return isinstance(getattr(node, "ctx", None), ast.Store)


def unpacked(target: ast.expr) -> list[ast.expr]:
    """Flatten `a, (b, c)` into its three expressions."""
    if not isinstance(target, ast.Tuple | ast.List):
        return [target]
    elements = []
    for element in target.elts:
        elements += unpacked(element)
    return elements


def parameter_names(function: Function) -> list[str]:
    names = []
    for parameter in function.args.args:
        if parameter.arg != "self":
            names.append(parameter.arg)
    return names


def is_for_its_effect(source: Source, call: ast.Call) -> bool:
    return isinstance(source.parents[call], ast.Expr | ast.Lambda)


def _names_of_the_function(source: Source, node: ast.AST) -> list[Variable]:
    """The function around a node may be called as a global or as a method."""
    function = source.function_of(node)
    if function is None:
        return []
    return [Variable(None, function.name), Variable(None, f".{function.name}")]


def _parameters_that_may_get(function: Function, call: ast.Call, argument: ast.AST) -> list[str]:
    names = parameter_names(function)
    if isinstance(argument, ast.keyword) and argument.arg in names:
        return [argument.arg]
    for name, given in zip(names, call.args, strict=False):
        if given is argument and not isinstance(given, ast.Starred):
            return [name]
    return [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]


def _containers_filled_by(source: Source, node: ast.AST) -> list[ast.expr]:
    """Return what a call such as `losses.append(x)` puts its arguments into."""
    if not isinstance(node, ast.Call) or not is_for_its_effect(source, node):
        return []
    if isinstance(node.func, ast.Attribute) and node.func.attr in _COLLECTS:
        return [node.func.value]
    if called_name(node) in ("heappush", "insort"):
        return node.args[:1]
    return []


def _other_operands(use: _Use, moved: Container[ast.AST]) -> Iterator[ast.AST]:
    """Yield the expressions that a value is combined with, which must be on the same device."""
    node = use.node
    combines = isinstance(node, ast.Call | ast.BinOp | ast.Compare | ast.Subscript)
    if combines and not _containers_filled_by(use.source, node):
        yield from _possible_gpu_operands(node, moved)
    if isinstance(node, ast.AugAssign) and node.target not in moved:
        yield node.target


def _possible_gpu_operands(node: ast.AST, moved: Container[ast.AST]) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if child not in moved and _operation(child) not in _GIVES_NO_GPU_TENSOR:
            yield child
            yield from _possible_gpu_operands(child, moved)


def _operation(node: ast.AST) -> str:
    """Name a call or an attribute. `.to('cpu')` counts as `cpu`, and `float(x)` as `item`."""
    if isinstance(node, ast.Attribute):
        return node.attr
    if not isinstance(node, ast.Call):
        return ""
    if called_name(node) == "to":
        return "cpu" if "'cpu'" in ast.unparse(node) else "cuda"
    if isinstance(node.func, ast.Name) and node.func.id == "float":
        return "item"
    return called_name(node)
