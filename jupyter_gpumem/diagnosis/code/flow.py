"""Where a value goes in the user's code, so that no edit changes what a later statement needs."""

import ast
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache
from typing import NamedTuple

from ...interpreter.source import Function, Source, called_name, identifier, last_name, words_in
from .liveness import locals_of

ASKS_FOR_GRADIENTS = frozenset(
    ("backward", "manual_backward", "grad", "autograd", "jacobian", "jacrev", "hessian", "vjp")
)
_LEAVES_THE_TENSOR = frozenset(
    ("item", "tolist", "numpy", "len", "int", "print", "shape", "size", "dtype", "clear")
)
_ENDS_THE_GRAPH = _LEAVES_THE_TENSOR | {"detach", "data", "argmax"}
_SETS_THE_DEVICE = _LEAVES_THE_TENSOR | {"cpu", "cuda", "load_state_dict", "save"}
_WITH_A_TARGET = (ast.AugAssign, ast.AnnAssign, ast.NamedExpr, ast.For, ast.comprehension)
_COLLECTS = ("append", "extend", "insert", "add", "put", "appendleft", "update", "setdefault")

Variable = tuple[Function | None, str]  # An attribute's name starts with a dot, and has no scope.


class Site(NamedTuple):
    """A node, in its cell or file."""

    source: Source
    node: ast.AST

    @staticmethod
    def all_in(bodies: Iterable["Site"]) -> list["Site"]:
        found = (Site(source, node) for source, body in bodies for node in ast.walk(body))
        return list(dict.fromkeys(found))


class Flow:
    """It follows names and not objects, so it may find a use that never happens."""

    def __init__(self, bodies: Iterable[Site]) -> None:
        self.sites = Site.all_in(bodies)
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
        while isinstance(node, ast.Subscript | ast.Starred | ast.Call):
            node = node.func if isinstance(node, ast.Call) else node.value
            if isinstance(node, ast.Attribute) and node.attr in ("get", "setdefault"):
                node = node.value
        if not isinstance(node, ast.Name):
            return None, f".{last_name(node)}"
        for outer in source.around(node):
            if isinstance(outer, Function) and node.id in self._locals_of(outer):
                return outer, node.id
        return None, node.id

    def mentions_of(self, names: Container[str]) -> list[Site]:
        return [site for site in self.sites if identifier(site.node) in names]

    def is_users_function(self, name: str) -> bool:
        return name in self._functions

    def words_behind(self, node: ast.AST) -> set[str]:
        """The names in this code, and in all the user's functions that it may call."""
        words, pending = set(), words_in(node) | {"forward", "__call__"}
        while pending:
            words.add(word := pending.pop())
            for function in self._functions.get(word, ()):
                pending |= words_in(function) - words
        return words

    def differentiations(self, starts: Iterable[Site], by_a_library: bool) -> list[Site]:
        """Where a gradient is taken of these values. A library may take it of what is returned."""
        found = []
        for (source, node), _ in self._uses(starts, _ENDS_THE_GRAPH):
            is_asked = isinstance(node, ast.Call) and called_name(node) in ASKS_FOR_GRADIENTS
            if is_asked or (by_a_library and self._leaves_the_users_code(source, node)):
                found.append(Site(source, node))
        return found

    def meets_the_gpu(self, starts: Iterable[Site], is_on_the_gpu: Callable[[Site], bool]) -> bool:
        """Whether these values, once on the CPU, could be used together with one on the GPU."""
        uses = list(self._uses(starts, _SETS_THE_DEVICE))
        moved = {node for (_, node), _ in uses} | {part for _, part in uses}
        for (source, node), part in uses:
            if (
                isinstance(node, ast.Call)
                and part is node.func
                and identifier(part) in self._functions
            ):
                continue  # The value is what the call returns.
            if self._leaves_the_users_code(source, node):
                return True
            combines = isinstance(node, ast.Call | ast.BinOp | ast.Compare | ast.Subscript)
            if combines and not _receivers(node, source):
                others = _reaching(node, moved, _LEAVES_THE_TENSOR | {"cpu"})
                if any(is_on_the_gpu(Site(source, other)) for other in others):
                    return True
            target = node.target if isinstance(node, ast.AugAssign) else None
            if target and target not in moved and is_on_the_gpu(Site(source, target)):
                return True
        return False

    def _uses(self, starts: Iterable[Site], ends: Container[str]) -> Iterator[tuple[Site, ast.AST]]:
        """Each expression and statement that a value becomes a part of, with that part."""
        pending = [
            each for each in starts if type(getattr(each.node, "ctx", None)) is not ast.Store
        ]
        followed: set[Variable] = set()
        while pending:
            source, part = pending.pop()
            for node in source.around(part):
                if _word_of(node) in ends or isinstance(node, ast.Lambda):
                    break
                yield Site(source, node), part
                for variable in set(self._assigned(source, node, part)) - followed:
                    followed.add(variable)
                    pending += self._reads.get(variable, ())
                if isinstance(node, ast.stmt):
                    break
                part = node

    def _assigned(self, source: Source, node: ast.AST, part: ast.AST) -> Iterator[Variable]:
        """The variables that get a value because it is this part of a node."""
        targets: list[ast.expr] = []
        if isinstance(node, ast.Assign):
            targets = node.targets
        elif isinstance(node, _WITH_A_TARGET):
            targets = [node.target]
        elif isinstance(node, ast.Call) and part is not node.func:
            targets = _receivers(node, source)
            for function in self._functions.get(called_name(node), ()):
                yield from ((function, name) for name in parameters_for(function, node, part))
        elif isinstance(node, ast.Return | ast.Yield) and (owner := source.function_of(node)):
            yield from ((None, owner.name), (None, f".{owner.name}"))
        for target in targets:
            yield from (self.variable(source, single) for single in unpacked(target))

    def _leaves_the_users_code(self, source: Source, node: ast.AST) -> bool:
        function = source.function_of(node) if isinstance(node, ast.Return) else None
        names = (function.name, f".{function.name}") if function else ()
        return bool(names) and not any((None, name) in self._reads for name in names)


def unpacked(target: ast.expr) -> list[ast.expr]:
    if isinstance(target, ast.Tuple | ast.List):
        return [single for element in target.elts for single in unpacked(element)]
    return [target]


def parameters_for(function: Function, call: ast.Call, argument: ast.AST) -> list[str]:
    """Those that may get this argument."""
    names = [parameter.arg for parameter in function.args.args if parameter.arg != "self"]
    if isinstance(argument, ast.keyword) and argument.arg in names:
        return [argument.arg]
    for name, given in zip(names, call.args, strict=False):
        if given is argument and not isinstance(given, ast.Starred):
            return [name]
    return [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]


def is_for_its_effect(source: Source, call: ast.Call) -> bool:
    return isinstance(source.parents[call], ast.Expr | ast.Lambda)


def _receivers(node: ast.AST, source: Source) -> list[ast.expr]:
    """What a call may put its arguments into, if it is made only for its effect."""
    if not isinstance(node, ast.Call) or not is_for_its_effect(source, node):
        return []
    if isinstance(node.func, ast.Attribute) and node.func.attr in _COLLECTS:
        return [node.func.value]
    return node.args[:1] if called_name(node) in ("heappush", "insort") else []


def _reaching(
    node: ast.AST, but_not: Container[ast.AST], ends: Container[str]
) -> Iterator[ast.AST]:
    """The parts of an expression whose values reach it as tensors."""
    for child in ast.iter_child_nodes(node):
        if child not in but_not and _word_of(child) not in ends:
            yield child
            yield from _reaching(child, but_not, ends)


def _word_of(node: ast.AST) -> str:
    if isinstance(node, ast.Call) and called_name(node) == "to":
        return "cpu" if "'cpu'" in ast.unparse(node) else "cuda"
    if isinstance(node, ast.Call):
        is_a_number = isinstance(node.func, ast.Name) and node.func.id == "float"
        return "item" if is_a_number else called_name(node)
    return identifier(node) if isinstance(node, ast.Attribute) else ""
