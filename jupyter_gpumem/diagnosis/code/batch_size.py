"""Find where the user typed the size of the batch."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeGuard

from ...interpreter.source import Function, Loop, Place, Source, called_name, identifier, words_in
from .flow import Site
from .liveness import names_assigned

_BATCH_SIZE = re.compile(r"(?i:batch.?s(ize|z)|chunk_?size|(^|_)(batch|bsz?)$|^bs_)|^B$")
_FOR_EVALUATION = re.compile(r"eval|val|test|infer", re.IGNORECASE)
# These calls take the size at this position. A model's batch may be a few times what they got.
_POSITIONS = {"DataLoader": 1, "split": 0, "range": 2, "batched": 1}
_MOST_VIEWS, _LARGEST_EXPONENT = 8, 30
_MAKE_A_SHAPE = re.compile(r"(rand|randn|randint|zeros|ones|empty|full|view|reshape|expand)$")


class Number(NamedTuple):
    """A whole number in the user's code, with the name that it is given there."""

    source: Source
    node: ast.expr
    value: int
    label: str


class BatchSize(NamedTuple):
    """The numbers that must change together, and the length of the batch that they gave."""

    numbers: list[Number]
    length: int


def find(
    sites: Sequence[Site], running: Sequence[Site], lengths: Sequence[int], trains: bool
) -> BatchSize | None:
    """`running` has the statements that were running, and `lengths` the likeliest first."""
    functions = {node.name: node for _, node in sites if isinstance(node, Function)}
    labelled = [(site, _label(*site, functions)) for site in sites if _is_a_value(site.node)]
    aliases = {identifier(node) for (_, node), label in labelled if _BATCH_SIZE.search(label)}
    numbers = [
        Number(source, node, value, label)
        for (source, node), label in labelled
        if isinstance(node, ast.expr) and (value := _whole_number(node)) > 1
    ]
    named = [n for n in numbers if _BATCH_SIZE.search(n.label) or n.label in aliases - {""}]
    for length in lengths:
        on_the_spot = _on_the_spot(numbers, running, length)
        if chosen := _for_the_purpose([n for n in named if n.value == length], trains):
            return BatchSize(list(dict.fromkeys(_latest(chosen) + on_the_spot)), length)
    length = lengths[0] if lengths else 0
    if on_the_spot := _on_the_spot(numbers, running, length):
        return BatchSize(on_the_spot, length)
    named = _for_the_purpose(named, trains)
    typed = max((number.value for number in named), default=0)
    is_a_multiple = typed and length % typed == 0 and length <= _MOST_VIEWS * typed
    if length and (is_a_multiple or typed > length):
        return BatchSize(_latest([n for n in named if n.value == typed]), length)
    return None


def obstacle(sites: Sequence[Site], running: Sequence[Site], size: BatchSize, trains: bool) -> str:
    """Why a smaller number alone would break the code or change its result. It may be empty."""
    first, changing = size.numbers[0], {number.node for number in size.numbers}
    cut = {identifier(node.value) for _, node in sites if _is_a_slice(node)}
    for source, node in sites:
        is_equal = isinstance(node, ast.Constant) and node.value == first.value
        if is_equal and node not in changing and _may_count_samples(source, node, cut):
            place = Place(source, getattr(node, "lineno", 0))
            return f"{place} also has {first.value:,}, which may have to change with it."
    for source, loop in [site for site in running if isinstance(site.node, ast.For)][-1:]:
        if isinstance(loop, ast.For) and _has_a_fixed_count(sites, loop, size, trains):
            return f"The loop on {Place(source, loop.lineno)} would then cover fewer samples."
    return ""


def _is_a_slice(node: ast.AST) -> TypeGuard[ast.Subscript]:
    return isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice)


def _may_count_samples(source: Source, node: ast.AST, cut: set[str]) -> bool:
    """As in `x.view(64, -1)` or `i * 64`. A layer's width does not, nor does the length of a data
    set, which the code cuts into batches."""
    if not cut.isdisjoint(names_assigned(source.statement_of(node))):
        return False
    around = list(source.around(node))
    calls = [ast.unparse(outer.func) for outer in around if isinstance(outer, ast.Call)]
    if any("nn." in call or "Data" in call for call in calls):
        return False
    is_a_factor = isinstance(around[0], ast.BinOp) and bool(words_in(around[0]))
    is_in_a_loop = any(isinstance(outer, Loop) for outer in around)
    return (is_a_factor and is_in_a_loop) or any(_cuts_or_makes(node, around))


def _has_a_fixed_count(sites: Sequence[Site], loop: ast.For, size: BatchSize, trains: bool) -> bool:
    """Whether its rounds do not follow the batch size, although what it gets through does."""
    if not isinstance(loop.iter, ast.Call) or called_name(loop.iter) not in ("range", "trange"):
        return False
    labels = {number.label for number in size.numbers} - {""}
    derived = set(labels)
    for _, node in sites:
        if isinstance(node, ast.Assign) and words_in(node.value) & derived:
            derived |= words_in(node.targets[0])
    in_the_header = {number.node for number in size.numbers} & set(ast.walk(loop.iter))
    if in_the_header or derived & words_in(loop.iter):
        return False
    products = [words_in(node) for node in ast.walk(loop) if isinstance(node, ast.BinOp)]
    is_an_offset = any(words & labels and words & words_in(loop.target) for words in products)
    collects = not trains and not words_in(loop).isdisjoint(("append", "extend", "cat"))
    return is_an_offset or collects


def _is_a_value(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant | ast.BinOp | ast.Name | ast.Attribute | ast.Subscript)


def _whole_number(node: ast.expr) -> int:
    """The value of `64`, `4 * 16` or `2**6` on one line. Anything else gives 0."""
    if isinstance(node, ast.Constant):
        return node.value if type(node.value) is int else 0
    if not isinstance(node, ast.BinOp) or node.lineno != node.end_lineno:
        return 0
    left, right = _whole_number(node.left), _whole_number(node.right)
    if isinstance(node.op, ast.Pow) and 0 < right <= _LARGEST_EXPONENT:
        return int(left**right)
    return left * right if isinstance(node.op, ast.Mult) else 0


def _label(source: Source, node: ast.AST, functions: dict[str, Function]) -> str:
    """The variable, key or parameter that gets this value."""
    parent = source.parents[node]
    if isinstance(parent, ast.keyword):
        call = source.parents[parent]
        is_an_option = isinstance(call, ast.Call) and called_name(call) == "add_argument"
        return ast.unparse(call).partition(",")[0] if is_an_option else parent.arg or ""
    if isinstance(parent, ast.Assign | ast.AnnAssign) and node is parent.value:
        return identifier(next(ast.iter_child_nodes(parent)))
    if isinstance(parent, ast.Dict) and node in parent.values:
        return str(getattr(parent.keys[parent.values.index(node)], "value", ""))
    if isinstance(parent, ast.arguments) and node in parent.defaults:
        names = [*parent.posonlyargs, *parent.args][-len(parent.defaults) :]
        return names[parent.defaults.index(node)].arg
    if isinstance(parent, ast.Tuple) and node in parent.elts:
        outer = source.parents[parent]
        if isinstance(outer, ast.Assign) and parent is outer.value:
            targets = dict(zip(parent.elts, getattr(outer.targets[0], "elts", ()), strict=False))
            return identifier(targets.get(node, parent))
    if isinstance(parent, ast.Call) and node in parent.args:
        return _parameter(parent, parent.args.index(node), functions)
    return ""


def _parameter(call: ast.Call, position: int, functions: dict[str, Function]) -> str:
    name = called_name(call)
    if name in functions:
        names = [each.arg for each in functions[name].args.args if each.arg != "self"]
        return "".join(names[position : position + 1])
    if name == "split" and ast.unparse(call.func) == "torch.split":
        position -= 1
    return "batch size" if _POSITIONS.get(name) == position else ""


def _for_the_purpose(numbers: list[Number], trains: bool) -> list[Number]:
    """Training and evaluation may each have a size of their own."""
    suited = []
    for number in numbers:
        statement = number.source.statement_of(number.node)
        names = words_in(statement.targets[0]) if isinstance(statement, ast.Assign) else ()
        is_for_evaluation = bool(_FOR_EVALUATION.search(" ".join([number.label, *names])))
        if is_for_evaluation != trains:
            suited.append(number)
    return suited or numbers


def _latest(numbers: list[Number]) -> list[Number]:
    """Of the cells that set the size, the last one has replaced what the others did."""
    outside = [number for number in numbers if not number.source.function_of(number.node)]
    last = max((number.source.count or 0 for number in outside), default=0)
    return [n for n in numbers if n not in outside or (n.source.count or 0) == last]


def _on_the_spot(numbers: list[Number], running: Sequence[Site], length: int) -> list[Number]:
    """Those with which the running loops and calls cut or make each batch.

    A number that sets the size of the data itself is not among them: a smaller one loses data.
    """
    functions = {getattr(source.function_of(node), "name", None) for source, node in running}
    innermost = {node for _, node in running if not hasattr(node, "body")}
    repeated = {node for _, node in running if isinstance(node, Loop)}
    found = []
    for number in (each for each in numbers if each.value == length):
        around = list(number.source.around(number.node))
        call = around[0]
        is_the_argument = isinstance(call, ast.Call) and call.args == [number.node]
        is_running = isinstance(call, ast.Call) and called_name(call) in functions
        if is_the_argument and is_running and not innermost.isdisjoint(around):
            found.append(number)
            continue
        if not repeated.isdisjoint(around) and any(_cuts_or_makes(number.node, around)):
            found.append(number)
    return found


def _cuts_or_makes(node: ast.AST, around: list[ast.AST]) -> Iterator[bool]:
    parent, outer = around[:2]
    yield isinstance(parent, ast.BinOp) and isinstance(outer, ast.Slice)
    sizes, call = (parent.elts, outer) if isinstance(parent, ast.Tuple) else ([], parent)
    if isinstance(call, ast.Call) and _MAKE_A_SHAPE.match(called_name(call)):
        yield (sizes or call.args)[0] is node and (bool(sizes) or called_name(call) != "randint")
