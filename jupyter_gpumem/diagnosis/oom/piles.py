"""Values that grew while the cell ran: what a loop keeps of each round."""

import ast
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...heap.holders import Search
from ...heap.paths import RetentionPath, retention_paths
from ...heap.removals import is_metric
from ...heap.roots import Source as RootSource
from ...interpreter.objects import is_a, own_attributes, sequence_items
from ...pytorch import tensors
from ...results.fixes import Command, Fix, Wording
from ...units import counted
from ..code import edits, stores
from ..code.liveness import is_local
from ..code.source import Function, Place, called_name
from ..code.stores import Store
from .stack import Stack

_RECENT_CELLS = 100
_MOST_PER_NAME = 50


@dataclass(frozen=True)
class Pile:
    """Blocks that the step did not need, and that another run would pile up again."""

    what: str  # in words, with where it grew
    blocks: frozenset[int]
    change: str  # to the user's code
    emptying: Fix | None = None  # what drops this run's part, where `clean` does not
    variable: str | None = None  # that it is under
    is_graph: bool = False
    is_stale: bool = False  # nothing adds to it: it is only the last round's


@dataclass(frozen=True)
class Growing:
    """An object that is added to, by a statement of the user's or else by a library."""

    node: int
    store: Store | None = None
    label: str = ""
    change: str = ""


def growing(stack: Stack, search: Search) -> list[Growing]:
    """Each object once, with the likeliest statement: the failed code's, or the newest cell's."""
    snapshot, attributes = search.snapshot, _attributes_by_name(search)
    found: dict[int, Growing] = {}
    running = [place.source for _, place in reversed(stack.users)]
    for source in dict.fromkeys([*running, *stack.sources.recent_cells(_RECENT_CELLS)]):
        for store in stores.stores_in(source):
            values = _variable(store, stack)
            if not store.is_of_a_variable:
                values = [snapshot.object(n) for n in attributes.get(store.name, ())]
            for owner in values[:_MOST_PER_NAME] if _may_have_run(store, stack) else ():
                value = _subscripted(owner, store.target)
                if id(value) in snapshot.graph.parents and _can_pile_up(store, value, stack):
                    found.setdefault(id(value), Growing(id(value), store))
    for node in snapshot.graph.children:
        if is_metric(snapshot.object(node)):
            found[node] = Growing(node)
    return list(found.values())


def _attributes_by_name(search: Search) -> dict[str, list[int]]:
    """Those of any object that lead to GPU memory."""
    snapshot, graph = search.snapshot, search.snapshot.graph
    found: dict[str, list[int]] = {}
    for node in graph.children.keys() - snapshot.index.tensors - graph.autograd_nodes:
        for name, value in list(own_attributes(snapshot.object(node)).items()):
            if id(value) in graph.parents and type(name) is str:
                found.setdefault(name, []).append(id(value))
    return found


def _variable(store: Store, stack: Stack) -> list[Any]:
    """The local or global that the statement adds to, if it is to be had."""
    function = store.place.function
    for call, place in reversed(stack.users):
        if function and place.source is store.place.source and store.name in call.locals:
            around = [each for each in store.place.statements if isinstance(each, Function)]
            if place.function in around:
                return [call.locals[store.name]]
    if function and is_local(store.name, function):
        return []
    scopes = [c.frame.f_globals for c, place in stack.users if place.source is store.place.source]
    return [(scopes or [stack.namespace])[0].get(store.name)]


def _may_have_run(store: Store, stack: Stack) -> bool:
    """In this cell. Any function may have been called, as a hook is."""
    for _, place in stack.users:
        if place.source is store.place.source and place.function is store.place.function:
            last = place.loops[0].end_lineno if place.loops else place.line
            return store.place.line <= (last or 0) or store.is_in_a_lambda
    return store.kind != "carry" and bool(store.place.function or store.is_in_a_lambda)


def _subscripted(value: Any, target: ast.expr) -> Any:
    """For `history['loss']`, that entry. With any other key, the whole stands for it."""
    if not isinstance(target, ast.Subscript) or not isinstance(target.slice, ast.Constant):
        return value
    return dict.get(value, target.slice.value) if is_a(value, dict) else value


def _can_pile_up(store: Store, value: Any, stack: Stack) -> bool:
    function = store.place.function
    if function and function.name == "forward" and isinstance(store.target, ast.Name):
        return False  # a model's own working
    if store.kind == "carry":  # a state that goes from one backward pass to the next
        return bool(stores.backward_in(list(store.place.loops)))
    if is_a(value, tensors.reader().tensor_type):
        return store.kind in ("sum", "join")
    if stack.cell and stack.has("_call_impl", "_engine_run_backward"):
        statements = stack.cell.statements
        is_filled_here = any(store.place.source is place.source for _, place in stack.users)
        is_input = statements and stores.is_read_by(statements[0], store)
        if is_input and not (is_filled_here and store.place.line >= statements[0].lineno):
            return False
    return store.kind != "join" and is_a(value, list, dict, set, deque)


class PileMaker:
    """Words each pile, and its cure."""

    def __init__(self, stack: Stack, search: Search, earlier: set[int], wording: Wording) -> None:
        self._stack, self._search, self._snapshot = stack, search, search.snapshot
        self._earlier, self._wording = earlier, wording

    def pile(self, each: Growing, blocks: set[int]) -> Pile:
        snapshot, value, store = self._snapshot, self._snapshot.object(each.node), each.store
        outside_graphs = snapshot.graph.blocks_of(snapshot.below_in_python([each.node])) & blocks
        is_graph = 2 * snapshot.blocks.bytes_of(outside_graphs) < snapshot.blocks.bytes_of(blocks)
        path, variable = self._path(each.node)
        if store:
            items = _items(value)
            how_many = f"{counted(len(items), 'item')}, " if items else ""
            graphs = "with autograd graphs, " if is_graph else ""
            what = f"`{store.code}` ({how_many}{graphs}which {store.place} adds to)"
            is_light = 20 * snapshot.blocks.bytes_of(outside_graphs) < snapshot.blocks.bytes_of(
                blocks
            )
            change = self._change(store, items, is_graph, is_light, path if variable else None)
        elif is_metric(value):
            what = f"`{path.text}` (a metric that keeps every batch)"
            change = (
                f"Make `{path.text}` with `compute_on_cpu=True`, so that it keeps them on the CPU"
            )
        else:
            return Pile(each.label, frozenset(blocks), each.change)
        emptying = self._emptying(value, path, blocks, is_graph) if variable else None
        return Pile(what, frozenset(blocks), change, emptying, variable, is_graph)

    def _path(self, node: int) -> tuple[RetentionPath, str | None]:
        root, chain = self._search.attribution.chain_to(node)
        path = retention_paths(self._snapshot, root, chain)[-1]
        return path, root.label if root.source is RootSource.VARIABLE else None

    def _emptying(self, value: Any, path: RetentionPath, blocks: set[int], is_graph: bool) -> Fix:
        """Only what this run has added may be thrown away."""
        if path.code and is_metric(value):
            return Fix((), (f"{path.code}.reset()",))
        is_all_new = self._earlier.isdisjoint(blocks)
        items = [id(each) for each in _items(value)]
        is_plain = type(value) is list or type(value) is dict
        if (
            path.code
            and is_plain
            and is_all_new
            and self._snapshot.graph.parents.keys() >= set(items)
        ):
            return Fix((), (f"{path.code}.clear()",))
        return Fix((Command("detach" if is_graph else "offload", (path.text,)),))

    def _change(
        self,
        store: Store,
        items: list[Any],
        is_graph: bool,
        is_light: bool,
        path: RetentionPath | None,
    ) -> str:
        source, place = store.place.source, store.place
        if is_graph and (late := stores.waits_for_backward(store)):
            return (
                f"Call `backward()` on each round's loss inside the loop, and not on "
                f"{Place(source, late.lineno)}, which keeps every round's graph until then"
            )
        if store.kind == "carry":
            detached = (
                f"[each.detach() for each in {store.code}]" if items else f"{store.code}.detach()"
            )
            return (
                edits.put_before(place, f"{store.code} = {detached}")
                + ", to end each round's graph"
            )
        if store.kind == "join":
            return (
                f"On {place}, append each part's `.detach().cpu()` to a list, and join them after "
                "the loop"
            )
        if not items:
            code = edits.with_calls(source, store.value, ".detach()")
            return edits.replace(source, store.value, code) + ", so that the sum keeps no graph"
        is_of_a_tensor = store.kind == "item" or id(items[-1]) in self._snapshot.index.base_of
        sample = items[-1] if is_of_a_tensor else items[-len(getattr(store.value, "elts", [0])) :]
        if lighter := stores.lighter(source, store.value, sample, is_light):
            outcome = "keeps no graphs" if is_light else "collects on the CPU"
            return (
                f"{edits.replace(source, store.value, lighter)}, so that `{store.code}` {outcome}"
            )
        if path and place.loops and source.is_cell:
            start = Place(source, place.loops[-1].body[0].lineno)
            offload = self._wording.mention("offload", path.text).strip("`")
            return edits.put_before(start, offload) + ", so that earlier rounds wait on the CPU"
        return f"On {place}, keep only the tensors that you need, each with `.detach().cpu()`"


def _items(value: Any) -> list[Any]:
    return list(dict.values(value)) if is_a(value, dict) else sequence_items(value)


def in_a_comprehension(stack: Stack, gone: dict[int, int]) -> Iterator[Pile]:
    """The list that a comprehension was filling went with the error. Its blocks are `gone`."""
    repeated = {size for size, count in Counter(gone.values()).items() if count > 2}
    blocks = frozenset(address for address, size in gone.items() if size in repeated)
    for call, place in stack.users if blocks else ():
        if call.name == "forward" or (place.function and place.function.name == "forward"):
            return
        for node in place.nodes:
            if isinstance(node, ast.ListComp | ast.GeneratorExp | ast.DictComp):
                item = node.value if isinstance(node, ast.DictComp) else node.elt
                what = f"the results that the comprehension on {place} had collected"
                yield Pile(what, blocks, _change_of_item(place, item))
                return


def _change_of_item(place: Place, item: ast.expr) -> str:
    if isinstance(item, ast.Call) and called_name(item) in ("cuda", "to"):
        return f"On {place}, leave the items on the CPU, and move each only as it is used"
    code = edits.with_calls(place.source, item, ".detach().cpu()")
    return edits.replace(place.source, item, code) + ", so that they collect on the CPU"
