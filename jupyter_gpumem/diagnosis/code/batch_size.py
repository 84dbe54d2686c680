"""Find where the user typed the batch size, and whether that number alone can be changed."""

import ast
import re
from collections.abc import Sequence
from typing import NamedTuple

from ...interpreter.source import (
    Function,
    Loop,
    Source,
    SourceLine,
    called_name,
    identifier,
    words_in,
)
from . import edits
from .edits import Splice
from .flow import Site, parameter_names
from .liveness import names_assigned

_BATCH_SIZE = re.compile(r"(?i:batch.?s(ize|z)|chunk_?size|(^|_)(batch|bsz?)$|^bs_)|^B$")
_FOR_EVALUATION = re.compile(r"eval|val|test|infer", re.IGNORECASE)
_TAKES_A_SHAPE = re.compile(r"(rand|randn|randint|zeros|ones|empty|full|view|reshape|expand)$")
_POSITION_OF_THE_SIZE = {"DataLoader": 1, "split": 0, "range": 2, "batched": 1}
_VALUES = (ast.Constant, ast.BinOp, ast.Name, ast.Attribute, ast.Subscript)
_MOST_VIEWS = 8  # A model may get several views of each sample, and so a multiple of the size.
_LARGEST_EXPONENT = 30


class Number(NamedTuple):
    """A whole number in the user's code."""

    source: Source
    node: ast.expr
    value: int
    label: str  # This variable, key or parameter gets the number.


class TypedSize(NamedTuple):
    """The numbers that must change together, and the length of the batch that they gave."""

    numbers: list[Number]
    length: int

    def changed_to(self, size: int) -> list[Splice]:
        return [edits.replace(number.source, number.node, str(size)) for number in self.numbers]


def find(
    sites: Sequence[Site], running: Sequence[Site], lengths: Sequence[int], trains: bool
) -> TypedSize | None:
    """`running` has the statements that were running. The likeliest of `lengths` is first."""
    numbers, named = _numbers_in(sites)
    for length in lengths:
        matching = _with_value(named, length)
        if matching:
            chosen = _still_in_effect(_for_this_mode(matching, trains))
            chosen += _inline_sizes(numbers, running, length)
            return TypedSize(list(dict.fromkeys(chosen)), length)
    if not lengths or lengths[0] == 0:
        return None

    length = lengths[0]
    inline = _inline_sizes(numbers, running, length)
    if inline:
        return TypedSize(inline, length)
    named = _for_this_mode(named, trains)
    if not named:
        return None
    largest = max(number.value for number in named)
    is_a_multiple = length % largest == 0 and length <= _MOST_VIEWS * largest
    if is_a_multiple or largest > length:  # A small data set gives a batch that is not full.
        return TypedSize(_still_in_effect(_with_value(named, largest)), length)
    return None


def obstacle(sites: Sequence[Site], running: Sequence[Site], size: TypedSize, trains: bool) -> str:
    """Say why a smaller number alone would break the code or change its result, if it would."""
    value = size.numbers[0].value
    changing = {number.node for number in size.numbers}
    sliced = set()
    for _, node in sites:
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):
            sliced.add(identifier(node.value))
    for source, node in sites:
        if not isinstance(node, ast.Constant) or node.value != value or node in changing:
            continue
        if _may_count_samples(source, node, sliced):
            place = SourceLine(source, node.lineno)
            return f"{place} also has {value:,}, which may have to change with it."

    for source, node in reversed(running):
        if isinstance(node, ast.For):
            if _would_cover_fewer_samples(sites, node, size, trains):
                return (
                    f"The loop on {SourceLine(source, node.lineno)} would then cover fewer samples."
                )
            break
    return ""


def _may_count_samples(source: Source, node: ast.AST, sliced: set[str]) -> bool:
    """The 64 in `x.view(64, -1)` or `i * 64` may. A layer's width or a data set's length cannot."""
    if sliced & names_assigned(source.statement_of(node)):
        return False
    around = list(source.around(node))
    for outer in around:
        if isinstance(outer, ast.Call):
            callee = ast.unparse(outer.func)
            if "nn." in callee or "Data" in callee:
                return False
    is_a_factor = isinstance(around[0], ast.BinOp) and bool(words_in(around[0]))
    is_in_a_loop = any(isinstance(outer, Loop) for outer in around)
    return (is_a_factor and is_in_a_loop) or _sizes_a_slice_or_tensor(node, around)


def _would_cover_fewer_samples(
    sites: Sequence[Site], loop: ast.For, size: TypedSize, trains: bool
) -> bool:
    """Whether the loop has a fixed count, although its samples depend on the batch size."""
    if not isinstance(loop.iter, ast.Call) or called_name(loop.iter) not in ("range", "trange"):
        return False
    in_the_header = set(ast.walk(loop.iter))
    if any(number.node in in_the_header for number in size.numbers):
        return False
    labels = {number.label for number in size.numbers} - {""}
    derived = set(labels)
    for _, node in sites:
        if isinstance(node, ast.Assign) and words_in(node.value) & derived:
            derived |= words_in(node.targets[0])
    if derived & words_in(loop.iter):
        return False

    for node in ast.walk(loop):
        if isinstance(node, ast.BinOp):
            words = words_in(node)
            if words & labels and words & words_in(loop.target):  # This is an offset into the data.
                return True
    collects_results = not words_in(loop).isdisjoint(("append", "extend", "cat"))
    return collects_results and not trains


def _numbers_in(sites: Sequence[Site]) -> tuple[list[Number], list[Number]]:
    """Return all whole numbers above 1, and those of them that are named as a batch size."""
    functions = {}
    for _, node in sites:
        if isinstance(node, Function):
            functions[node.name] = node
    numbers = []
    aliases = set()  # `DataLoader(data, batch_size=n)` makes `n` an alias.
    for source, node in sites:
        if not isinstance(node, _VALUES):
            continue
        label = _label(source, node, functions)
        if _BATCH_SIZE.search(label) and identifier(node):
            aliases.add(identifier(node))
        value = _whole_number(node)
        if value > 1:
            numbers.append(Number(source, node, value, label))
    named = []
    for number in numbers:
        if _BATCH_SIZE.search(number.label) or number.label in aliases:
            named.append(number)
    return numbers, named


def _with_value(numbers: list[Number], value: int) -> list[Number]:
    return [number for number in numbers if number.value == value]


def _whole_number(node: ast.expr) -> int:
    """Evaluate `64`, `4 * 16` or `2**6` on one line. Anything else gives 0."""
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    if not isinstance(node, ast.BinOp) or node.lineno != node.end_lineno:
        return 0
    left = _whole_number(node.left)
    right = _whole_number(node.right)
    if isinstance(node.op, ast.Pow) and 0 < right <= _LARGEST_EXPONENT:
        return int(left**right)
    if isinstance(node.op, ast.Mult):
        return left * right
    return 0


def _label(source: Source, node: ast.expr, functions: dict[str, Function]) -> str:
    """Name the variable, key or parameter that gets this value."""
    parent = source.parents[node]
    outer = source.parents.get(parent)
    if isinstance(parent, ast.keyword):
        if isinstance(outer, ast.Call) and called_name(outer) == "add_argument":
            return ast.unparse(outer).partition(",")[0]  # This has the option's name.
        return parent.arg or ""
    if isinstance(parent, ast.Assign) and node is parent.value:
        return identifier(parent.targets[0])
    if isinstance(parent, ast.AnnAssign) and node is parent.value:
        return identifier(parent.target)
    if isinstance(parent, ast.Dict) and node in parent.values:
        key = parent.keys[parent.values.index(node)]
        return str(getattr(key, "value", ""))
    if isinstance(parent, ast.arguments) and node in parent.defaults:
        with_defaults = [*parent.posonlyargs, *parent.args][-len(parent.defaults) :]
        return with_defaults[parent.defaults.index(node)].arg
    if isinstance(parent, ast.Tuple) and isinstance(outer, ast.Assign) and parent is outer.value:
        targets = getattr(outer.targets[0], "elts", ())
        for element, target in zip(parent.elts, targets, strict=False):
            if element is node:
                return identifier(target)
    if isinstance(parent, ast.Call) and node in parent.args:
        return _parameter_at(parent, parent.args.index(node), functions)
    return ""


def _parameter_at(call: ast.Call, position: int, functions: dict[str, Function]) -> str:
    name = called_name(call)
    if name in functions:
        parameters = parameter_names(functions[name])
        return parameters[position] if position < len(parameters) else ""
    if ast.unparse(call.func) == "torch.split":
        position -= 1  # The tensor comes first here, unlike in `x.split(n)`.
    if _POSITION_OF_THE_SIZE.get(name) == position:
        return "batch size"
    return ""


def _for_this_mode(numbers: list[Number], trains: bool) -> list[Number]:
    """Training and evaluation may each have a size of their own. If none suits, all are kept."""
    suited = []
    for number in numbers:
        names = [number.label]
        statement = number.source.statement_of(number.node)
        if isinstance(statement, ast.Assign):
            names += words_in(statement.targets[0])
        is_for_training = not _FOR_EVALUATION.search(" ".join(names))
        if is_for_training == trains:
            suited.append(number)
    return suited or numbers


def _still_in_effect(numbers: list[Number]) -> list[Number]:
    """Of the cells that set the size outside a function, the last has overwritten the others."""
    top_level = []
    for number in numbers:
        if not number.source.function_of(number.node):
            top_level.append(number)
    last_count = max((number.source.count or 0 for number in top_level), default=0)
    in_effect = []
    for number in numbers:
        if number not in top_level or (number.source.count or 0) == last_count:
            in_effect.append(number)
    return in_effect


def _inline_sizes(numbers: list[Number], running: Sequence[Site], length: int) -> list[Number]:
    """Find the numbers with which the running loops and calls cut or make each batch.

    A number that sets the size of the data itself is left out, since a smaller one loses data.
    """
    running_functions = set()
    simple_statements = set()
    loops = set()
    for source, node in running:
        function = source.function_of(node)
        if function:
            running_functions.add(function.name)
        if isinstance(node, Loop):
            loops.add(node)
        elif not hasattr(node, "body"):
            simple_statements.add(node)

    inline = []
    for number in _with_value(numbers, length):
        around = list(number.source.around(number.node))
        parent = around[0]
        is_passed_to_the_step = (
            isinstance(parent, ast.Call)
            and parent.args == [number.node]
            and called_name(parent) in running_functions
            and not simple_statements.isdisjoint(around)
        )
        is_in_a_loop = not loops.isdisjoint(around)
        makes_each_batch = is_in_a_loop and _sizes_a_slice_or_tensor(number.node, around)
        if is_passed_to_the_step or makes_each_batch:
            inline.append(number)
    return inline


def _sizes_a_slice_or_tensor(node: ast.AST, around: list[ast.AST]) -> bool:
    """Whether the node is the 64 in `x[i : i + 64]`, `randn(64, 3)` or `zeros((64, 3))`."""
    parent, outer = around[:2]
    if isinstance(parent, ast.BinOp):
        return isinstance(outer, ast.Slice)
    if isinstance(parent, ast.Tuple):
        return _takes_a_shape(outer) and parent.elts[0] is node
    if isinstance(parent, ast.Call) and called_name(parent) != "randint":  # It starts with a bound.
        return _takes_a_shape(parent) and parent.args[:1] == [node]
    return False


def _takes_a_shape(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and bool(_TAKES_A_SHAPE.match(called_name(node)))
