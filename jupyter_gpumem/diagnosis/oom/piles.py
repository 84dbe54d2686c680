"""Word what a loop keeps of each round, and the change that makes it keep less."""

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...heap.holders import Search
from ...heap.paths import RetentionPath, retention_paths
from ...heap.removals import is_metric
from ...heap.roots import Source as RootSource
from ...interpreter.objects import is_a, items_of
from ...results.fixes import Command, Fix, Wording
from ...units import counted
from ..code import edits, gradient_flow, stores
from ..code.gradient_flow import Flow
from ..code.source import Place, called_name
from ..code.stores import Store
from .growing import Growing
from .hooks import hooks_from
from .stack import Stack

_KEEP_LESS = "keep only the tensors that you need, each with `.detach().cpu()`"


@dataclass(frozen=True)
class Pile:
    """Blocks that the step did not need, and that another run would pile up again."""

    what: str  # in words, with where it grew
    blocks: frozenset[int]
    change: str  # to the user's code
    emptying: Fix | None = None  # what drops this run's part, where `clean` does not
    variable: str | None = None  # that it is under
    is_graph: bool = False
    unhooking: str | None = None  # a statement that removes the hook which would go on adding to it
    is_stale: bool = False  # nothing adds to it: it is only the last round's


class PileMaker:
    """Makes a pile of an object that has grown, unless training needs all of it."""

    def __init__(
        self, stack: Stack, search: Search, trains: bool, earlier: set[int], wording: Wording
    ) -> None:
        self._stack, self._search, self._snapshot = stack, search, search.snapshot
        self._trains, self._earlier, self._wording = trains, earlier, wording

    def pile(self, each: Growing, blocks: set[int]) -> Pile | None:
        if each.label:
            return Pile(each.label, frozenset(blocks), each.change)
        snapshot, value, store = self._snapshot, self._snapshot.object(each.node), each.store
        own = snapshot.graph.blocks_of(snapshot.below_in_python([each.node])) & blocks
        own_share = snapshot.blocks.bytes_of(own) / snapshot.blocks.bytes_of(blocks)
        is_graph = own_share < 0.5
        root, chain = self._search.attribution.chain_to(each.node)
        path = retention_paths(snapshot, root, chain)[-1]
        variable = root.label if root.source is RootSource.VARIABLE else None
        if store is None:
            what = f"`{path.text}` (a metric that keeps every batch)"
            change: str | None = f"Make `{path.text}` with `compute_on_cpu=True`"
        else:
            how_many = f"{counted(len(items_of(value)), 'item')}, " if items_of(value) else ""
            graphs = "with autograd graphs, " if is_graph else ""
            is_plain = variable and not store.is_of_a_variable and "._" not in path.text
            name = path.text if is_plain else store.code
            what = f"`{name}` ({how_many}{graphs}which {store.place} adds to)"
            change = self._change(store, each.node, own_share < 0.05, path if variable else None)
        if change is None:
            return None
        emptying = self._emptying(value, path, blocks, is_graph) if variable else None
        hooks = hooks_from(store.place, self._stack, self._search) if store else None
        if hooks and not hooks.removal:
            change += ". Remove the old hook with its handle, or it will go on collecting"
        removal = hooks.removal if hooks else None
        return Pile(what, frozenset(blocks), change, emptying, variable, is_graph, removal)

    def _emptying(self, value: Any, path: RetentionPath, blocks: set[int], is_graph: bool) -> Fix:
        """Only what this run has added may be thrown away."""
        if path.code and is_metric(value):
            return Fix((), (f"{path.code}.reset()",))
        is_all_on_gpus = all(id(each) in self._snapshot.graph.parents for each in items_of(value))
        is_all_new = is_all_on_gpus and self._earlier.isdisjoint(blocks)
        is_flat = not any(is_a(each, list) for each in items_of(value))
        if path.code and is_all_new and is_flat and (type(value) is list or type(value) is dict):
            return Fix((), (f"{path.code}.clear()",))
        return Fix((Command("detach" if is_graph else "offload", (path.text,)),))

    def _change(
        self, store: Store, node: int, graph_only: bool, path: RetentionPath | None
    ) -> str | None:
        place, value = store.place, self._snapshot.object(node)
        if store.kind == "carry":
            detached = f"{store.code}.detach()"
            if items_of(value):
                detached = f"[each.detach() for each in {store.code}]"
            change = edits.put_before(place, f"{store.code} = {detached}")
            return f"{change}, to end each round's graph"
        has_graphs = not self._snapshot.index.tensors_with_graphs.isdisjoint(
            self._snapshot.below_in_python([node])
        )
        if has_graphs and self._trains:
            flow = gradient_flow.of_name(place, store.name)
            if flow.backward and place.loops and graph_only:
                return (
                    "If each round's loss stands by itself, call `backward()` on it inside the "
                    f"loop, and not on {Place(place.source, flow.backward.lineno)}"
                )
            if _is_differentiated(flow, place, self._stack, store.name):
                return None
        if store.kind == "join":
            return (
                f"On {place}, append each part's `.detach().cpu()` to a list, and join them later"
            )
        if not items_of(value):
            code = edits.with_calls(place.source, store.value, ".detach()")
            return (
                f"{edits.replace(place.source, store.value, code)}, so that the sum keeps no graph"
            )
        return self._lighter(store, value, graph_only, path)

    def _lighter(
        self, store: Store, value: Any, graph_only: bool, path: RetentionPath | None
    ) -> str:
        source, place = store.place.source, store.place
        sample = _last_stored(store, value)
        is_a_row = id(sample) in self._snapshot.index.base_of  # of a tensor that `extend` took
        if store.kind != "item" and not is_a_row:
            sample = [sample] * len(getattr(store.value, "elts", [0]))
        if code := stores.lighter(source, store.value, sample, graph_only):
            outcome = "keeps no graphs" if graph_only else "collects on the CPU"
            return f"{edits.replace(source, store.value, code)}, so that `{store.code}` {outcome}"
        if path and place.loops and source.is_cell:
            offload = self._wording.mention("offload", path.text).strip("`")
            change = edits.put_before_statement(source, place.loops[-1].body[0], offload)
            return f"{change}, so that earlier rounds wait on the CPU"
        return f"On {place}, {_KEEP_LESS}"


def _last_stored(store: Store, value: Any) -> Any:
    """For `table[key].append(…)`, the value is the table."""
    is_nested = isinstance(store.target, ast.Subscript) and not store.has_a_fixed_key
    inner = [each for each in items_of(value) if items_of(each)] if is_nested else []
    return items_of(inner[-1] if inner else value)[-1]


def _is_differentiated(flow: Flow, place: Place, stack: Stack, name: str = "") -> bool:
    """Follows a returned value up the stack. A framework differentiates what a step returns."""
    places = [each for _, each in stack.users]
    here = [
        n for n, p in enumerate(places) if p.source is place.source and p.function is place.function
    ]
    if not here:  # a hook has collected it, for the failed code to use
        return any(_is_differentiated(gradient_flow.of_name(p, name), p, stack) for p in places)
    if flow.backward or not flow.is_returned:
        return flow.backward is not None
    is_a_step = place.function and place.function.name in ("training_step", "compute_loss")
    if here[0] == 0 or is_a_step:
        return True
    caller = places[here[0] - 1]
    return _is_differentiated(gradient_flow.of_result(caller), caller, stack)


def in_a_comprehension(stack: Stack, gone: dict[int, int], trains: bool) -> Iterator[Pile]:
    """The list that a comprehension was filling went with the error. Its blocks are `gone`."""
    repeated = {size for size, count in Counter(gone.values()).items() if count > 2}
    blocks = frozenset(address for address, size in gone.items() if size in repeated)
    for _, place in stack.users if blocks else ():
        if place.function and place.function.name == "forward":
            return
        if (item := _item_of_a_comprehension(place)) is None:
            continue
        if not (trains and _is_differentiated(gradient_flow.of_result(place), place, stack)):
            what = f"the results that the comprehension on {place} had collected"
            yield Pile(what, blocks, _change_of_item(place, item))
        return


def _item_of_a_comprehension(place: Place) -> ast.expr | None:
    for node in place.nodes:
        if isinstance(node, ast.DictComp):
            return node.value
        if isinstance(node, ast.ListComp | ast.GeneratorExp):
            return node.elt
    return None


def _change_of_item(place: Place, item: ast.expr) -> str:
    """No item is left to look at, so its form in the code must tell."""
    if isinstance(item, ast.Call) and called_name(item) in ("cuda", "to"):
        return f"On {place}, leave the items on the CPU, and move each only as it is used"
    if isinstance(item, ast.Tuple | ast.List | ast.Dict):
        return f"On {place}, {_KEEP_LESS}"
    change = edits.replace(
        place.source, item, edits.with_calls(place.source, item, ".detach().cpu()")
    )
    return f"{change}, so that they collect on the CPU (if each is more than a tensor, pick one)"
