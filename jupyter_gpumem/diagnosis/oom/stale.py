"""What the cell had made and was done with: the last round's values, and garbage."""

from collections.abc import Iterator
from typing import Any

from ...heap.graph import ReferenceGraph
from ...heap.roots import Source
from ...results.fixes import Command, Fix, Wording
from ...results.holders import GRAPH, PARAMETERS
from ...units import listed
from ..code import edits
from ..code.source import Place
from .ledger import Ledger
from .piles import Pile
from .stack import Stack


def variables(
    ledger: Ledger, stack: Stack, graph: ReferenceGraph, needed: set[int], wording: Wording
) -> Iterator[Pile]:
    for place, values in _dead_values(stack):
        blocks, names = set(), []
        for name in sorted(values):
            under = graph.blocks_under([id(values[name])]) - needed - ledger.earlier
            if ledger.size(under) >= ledger.least:
                blocks |= under
                names.append(name)
        if names:
            what, change = _words(place, names, blocks, ledger, stack, wording)
            is_graph = 2 * ledger.size(ledger.with_role(blocks, GRAPH)) > ledger.size(blocks)
            yield Pile(what, frozenset(blocks), change, is_graph=is_graph, is_stale=True)


def garbage(ledger: Ledger, stack: Stack, collected: int) -> Iterator[Pile]:
    """With the blocks that have gone, up to the bytes that have been `collected` since."""
    blocks = ledger.under(Source.GARBAGE)
    for address in sorted(ledger.gone, key=lambda each: -ledger.size([each])):
        if ledger.size([address]) <= collected:
            blocks.add(address)
            collected -= ledger.size([address])
    for _, place in stack.users:
        if place.loops:
            first = place.loops[-1].body[0]
            change = edits.put_before_statement(place.source, first, _collection(stack))
            what = "earlier rounds' garbage, which waits for the collector"
            yield Pile(what, frozenset(blocks - ledger.earlier), change)
            return


def _dead_values(stack: Stack) -> Iterator[tuple[Place, dict[str, Any]]]:
    for call, place in reversed(stack.users):
        if use := stack.in_function(call):
            yield place, {name: call.locals.get(name) for name in use.replaced}
    if stack.cell:
        names = stack.on_a_rerun.replaced.keys() - stack.at_the_failure.read
        yield stack.cell, {name: stack.namespace.get(name) for name in names}


def _words(
    place: Place, names: list[str], blocks: set[int], ledger: Ledger, stack: Stack, wording: Wording
) -> tuple[str, str]:
    quoted = listed([f"`{name}`" for name in names])
    if place is stack.cell and set(names) - stack.at_the_failure.replaced.keys():
        change = edits.put_before(place, wording.code(Fix((Command("offload", tuple(names)),))))
        change += f", or `del {', '.join(names)}` if you are done"
        return f"{quoted}, which this {wording.unit} had made and no longer used", change
    code = " = ".join([*names, "None"])
    if ledger.with_role(blocks, PARAMETERS):
        code += f"; {_collection(stack)}"  # optimizers and trainers are in cycles
    what = f"the last {'round' if place.loops else 'step'}'s {quoted}, about to be replaced"
    return what, edits.put_before(place, code)


def _collection(stack: Stack) -> str:
    return "gc.collect()" if "gc" in stack.namespace else "import gc; gc.collect()"
