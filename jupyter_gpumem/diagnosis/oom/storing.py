"""Find the line that fills what has grown, and change it if the values seen allow that."""

import ast
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...heap.members import members
from ...interpreter.objects import MISSING, is_a, items_of, own_attributes
from ...pytorch import tensors
from ...results.fixes import Command, Fix
from ...system import host_memory
from ..code import edits, rounds
from ..code.edits import Splice
from ..code.flow import Site, is_for_its_effect, unpacked
from ..code.source import Loop, Place, called_name, identifier, words_in
from .findings import NO_STEPS, Proposal
from .scene import Scene

_ON_THE_CPU = (
    "Store each result with `.detach().cpu()`, and move it back with `.cuda()` where it is used."
)
BACKWARD_IN_THE_LOOP = (
    "Call `backward()` on each step's loss inside the loop. The gradients add up the same."
)
_MOST_LEVELS, _MOST_LISTS, _FEW_ROUNDS = 6, 8, 20
_GIVE_A_TENSOR = ("mean", "sum", "argmax", "softmax", "sigmoid", "flatten", "squeeze", "logits")


class Grown(NamedTuple):
    """A container, or a tensor whose graph spans many steps."""

    node: int
    lists: list[int]  # The items are in these: the container itself, or a dict's lists.
    blocks: set[int]
    count: int  # It has this many items or steps.
    name: str


def is_differentiated(scene: Scene, grown: Grown) -> bool:
    """Then training needs its graphs, as it needs an RNN's outputs for each time step."""
    if not scene.trains or not _has_graphs(scene, grown):
        return False
    starts = _mentions(scene, _names_upwards(scene, grown.node)[:1])
    return bool(scene.stack.flow.differentiations(starts, scene.step.library_trains))


def has_only_losses(scene: Scene, grown: Grown) -> bool:
    items = [item for node in grown.lists for item in items_of(scene.snapshot.object(node))]
    return all(_is_a_gpu_tensor(item) and not tensors.reader().shape(item) for item in items)


def visible_bytes(scene: Scene, grown: Grown) -> int:
    inside = scene.snapshot.tensors_under([grown.node]) & scene.graph.block_of.keys()
    return sum(tensors.reader().visible_bytes(scene.snapshot.object(node)) for node in inside)


def for_a_container(scene: Scene, grown: Grown, smaller: list[Grown]) -> list[Proposal]:
    """The `smaller` ones follow it to the CPU, since labels are compared with predictions."""
    total, stored = scene.size(grown.blocks), _stored_in(scene, grown)
    if is_differentiated(scene, grown):
        return [Proposal(total, BACKWARD_IN_THE_LOOP)]
    own = scene.size(scene.graph.blocks_of(scene.snapshot.below_in_python([grown.node])))
    growth = _rounds_in_all(scene, grown) / max(1, min(grown.count, len(grown.blocks)))
    has_graphs, steps = _has_graphs(scene, grown), _emptying(scene, [grown])
    if has_graphs and (own * growth < scene.room / 2 or (math.isinf(growth) and 20 * own < total)):
        text = f"Store the values without their graphs{'' if stored else ', with `.detach()`'}."
        return [Proposal(total, text, _with_calls(stored, ".detach()"), steps)]
    followers = [each for each in smaller if _stored_in(scene, each)]
    moving = stored + [site for each in followers for site in _stored_in(scene, each)]
    names = [name for each in (grown, *followers) for name in _names_upwards(scene, each.node)[:1]]
    starts = moving + _mentions(scene, names)
    if visible_bytes(scene, grown) * growth > host_memory.available().bytes / 2:
        if math.isfinite(growth):
            text = "All of it would not fit in CPU RAM either. Store less, or write it to disk."
            return [Proposal(total, f"{text} If you move it to the CPU, move it back for use.")]
    elif not scene.stack.flow.meets_the_gpu(starts, lambda site: _is_on_the_gpu(scene, site)):
        if stored:
            splices = _with_calls(moving, ".detach().cpu()" if has_graphs else ".cpu()")
            emptying = _emptying(scene, [grown, *followers])
            return [Proposal(total, "Collect the results in CPU RAM.", splices, emptying)]
        if splices := _offloading_each_round(scene, grown):
            return [Proposal(total, "Let earlier rounds wait in CPU RAM.", splices, steps)]
    if scene.under(items_of(scene.snapshot.object(grown.node))) and _has_models(scene, grown):
        return [Proposal(total, "Keep only each model's score, or move it with `.cpu()` first.")]
    is_of_slices = 4 * visible_bytes(scene, grown) < own
    return [Proposal(total, "Store a `.clone()` of each slice." if is_of_slices else _ON_THE_CPU)]


def carrying_statements(scene: Scene, grown: Grown) -> list[tuple[Site, ast.expr]]:
    """Those that make its next value from its last, each with the target that they assign."""
    names, found = set().union(*_names_upwards(scene, grown.node)[:1]), []
    in_the_model = {place.function for place in _places_in_the_model(scene)}
    for source, node in scene.stack.flow.sites:
        if isinstance(node, ast.AugAssign):
            targets = [node.target]
        elif isinstance(node, ast.Assign):
            read = words_in(node.value)
            targets = [each for each in unpacked(node.targets[0]) if identifier(each) in read]
        else:
            continue
        for target in (each for each in targets if identifier(each) in names):
            is_for_one_step = (
                isinstance(target, ast.Name) and source.function_of(node) in in_the_model
            )
            if not is_for_one_step:
                found.append((Site(source, node), target))
    return found


def for_a_long_graph(scene: Scene, grown: Grown) -> list[Proposal]:
    """There is none if a later `backward()` needs all of it."""
    total, flow = scene.size(grown.blocks), scene.stack.flow
    carrying = carrying_statements(scene, grown)
    starts = _mentions(scene, _names_upwards(scene, grown.node)[:1])
    backward = flow.differentiations(starts, scene.step.library_trains) if scene.trains else []
    splices: list[Splice] = []
    for (source, statement), target in carrying:
        loop = next((node for node in source.around(statement) if isinstance(node, Loop)), None)
        is_in_each_round = any(loop in owner.around(node) for owner, node in backward)
        if backward and not is_in_each_round:
            is_a_sum = isinstance(statement, ast.AugAssign) or " + " in ast.unparse(statement)
            if is_a_sum and not tensors.reader().shape(scene.snapshot.object(grown.node)):
                return [Proposal(total, BACKWARD_IN_THE_LOOP)]
            text = f"Detach {grown.name} at the start of each step, and drop `retain_graph`."
            return [Proposal(total, text)] if _retains_graphs(scene) else []
        if _is_always_a_tensor(scene, grown, target) and isinstance(statement, ast.stmt):
            block = loop.body if loop and backward else None
            splices += _detaching(scene, grown, Site(source, statement), target, block)
    if backward and not carrying:
        return []
    splices = splices or _with_calls(_stored_in(scene, grown), ".detach()")
    text = "End each step's graph." if splices else f"Call `.detach()` on what {grown.name} takes."
    return [Proposal(total, text, splices, _emptying(scene, [grown]))]


def _detaching(
    scene: Scene, grown: Grown, site: Site, target: ast.expr, block: list[ast.stmt] | None
) -> list[Splice]:
    """If a `block` is given, its backward pass needs the graph until the block ends."""
    source, statement = site.source, site.source.statement_of(site.node)
    if isinstance(statement, ast.AugAssign) and not block:
        return edits.add_calls(source, statement.value, ".detach()")
    code = ast.unparse(target)
    is_one_tensor = id(scene.stack.value_of(Site(source, target))) == grown.node
    parent = _parent(scene, grown.node)
    if is_one_tensor or not is_a(parent, tuple, list):
        detached = f"{code}.detach()"
    elif type(parent) in (tuple, list) and all(map(_is_a_gpu_tensor, parent)):
        detached = f"{type(parent).__name__}(each.detach() for each in {code})"
    else:
        return []
    if block is None:
        return edits.add_after(source, statement, f"{code} = {detached}")
    return (
        edits.add_after_block(source, block, f"{code} = {detached}") if statement in block else []
    )


def _retains_graphs(scene: Scene) -> bool:
    return any(getattr(node, "arg", "") == "retain_graph" for _, node in scene.stack.flow.sites)


def for_a_comprehension(scene: Scene, place: Place, grown: Grown) -> list[Proposal]:
    """No item is left to look at, so its code must show that it is a tensor."""
    flow, total = scene.stack.flow, scene.size(grown.blocks)
    lists = [node for node in place.nodes if isinstance(node, ast.ListComp)]
    starts = [Site(place.source, node) for node in lists or place.calls()]
    if scene.trains and flow.differentiations(starts, scene.step.library_trains):
        return []
    if len(lists) == 1 and scene.step.model_call and _gives_a_tensor(scene, place, lists[0].elt):
        in_all = rounds.of(scene.stack.value_of, place.source, lists[0].generators[0].iter)
        fits = total / grown.count * in_all < host_memory.available().bytes / 2
        if fits and not flow.meets_the_gpu(starts, lambda site: _is_on_the_gpu(scene, site)):
            calls = ".detach().cpu()" if scene.failure.request.grad_enabled else ".cpu()"
            splices = edits.add_calls(place.source, lists[0].elt, calls)
            return [Proposal(total, "Collect the results in CPU RAM.", splices)]
    return [Proposal(total, f"Write it as a loop. {_ON_THE_CPU}")]


def _names_upwards(scene: Scene, node: int) -> list[set[str]]:
    """The words by which code can get at a node, and then at each object above it that has any."""
    graph, levels = scene.graph, []
    for _ in range(_MOST_LEVELS):
        names = {graph.roots[each].label for each in graph.parents[node] if each in graph.roots}
        for call in scene.stack.calls:
            names.update(name for name, value in call.locals.items() if id(value) == node)
        for owner in map(scene.snapshot.object, set(graph.parents[node]) - graph.roots.keys()):
            inside = dict.items(owner) if is_a(owner, dict) else own_attributes(owner).items()
            names.update(key for key, value in inside if id(value) == node and type(key) is str)
        mentioned = names & scene.stack.flow.words
        levels += [mentioned] if mentioned else []
        node = scene.search.attribution.parent.get(node, 0)
        if node not in graph.parents or node in graph.roots:
            break
    return levels


def _mentions(scene: Scene, levels: Sequence[set[str]]) -> list[Site]:
    names = set().union(*levels)
    return [site for site in scene.stack.flow.sites if identifier(site.node) in names]


def _stored_in(scene: Scene, grown: Grown) -> list[Site]:
    """The expressions whose tensors go into it. It is empty unless each of its lists has some."""
    found: list[Site] = []
    for node in grown.lists[:_MOST_LISTS] or [grown.node]:
        items = items_of(scene.snapshot.object(node))
        for names in _names_upwards(scene, node):
            stores = [pair for site in _mentions(scene, [names]) for pair in _stores(scene, site)]
            sites = [each for site, sure in stores for each in _tensors(scene, site, items, sure)]
            if sites and not _is_shared_with_numbers(scene, node, sites):
                found += sites
                break
        else:
            return []
    return list(dict.fromkeys(found))


def _stores(scene: Scene, mention: Site) -> Iterator[tuple[Site, bool]]:
    """What the statement around a mention puts in, and whether that becomes one item as it is."""
    source, node = mention
    statement, flow = source.statement_of(node), scene.stack.flow
    for outer in source.around(node):
        if isinstance(outer, ast.Subscript) and identifier(outer) and outer.value is node:
            return  # It goes on to another key's list.
        if isinstance(outer, ast.Subscript) and isinstance(outer.ctx, ast.Store):
            if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
                yield Site(source, statement.value), True
        break
    calls = [
        n for n in source.around(node) if isinstance(n, ast.Call) and is_for_its_effect(source, n)
    ]
    if calls and source.statement_of(call := calls[0]) is statement:
        is_the_receiver = node in ast.walk(call.func) or node in call.args[:1]
        is_known = not flow.is_users_function(called_name(call))
        arguments = [each for each in call.args if each is not node]
        if is_the_receiver and (call.func is not node) and _is_outermost(source, node, call):
            for argument in arguments[-1:] if is_known else arguments:
                is_many = called_name(call) in ("extend", "update") and is_known
                parts = getattr(argument, "elts", None) if is_many else None
                for part in parts or [argument]:
                    yield Site(source, part), is_known and (bool(parts) or not is_many)
    elif isinstance(statement, ast.Assign | ast.AugAssign):
        target = statement.target if isinstance(statement, ast.AugAssign) else statement.targets[0]
        is_extended = isinstance(statement, ast.AugAssign) or identifier(node) in words_in(
            statement.value
        )
        if target is node and is_extended:
            value = statement.value
            for added in (value.left, value.right) if isinstance(value, ast.BinOp) else (value,):
                for element in getattr(added, "elts", ()):
                    if not isinstance(element, ast.Starred):
                        yield Site(source, element), True


def _is_outermost(source: Any, node: ast.AST, call: ast.Call) -> bool:
    """In `self.losses.append(x)`, the call is on `losses` and not on `self`."""
    parent = source.parents[node]
    if not isinstance(parent, ast.Attribute) or parent is call.func:
        return True
    return parent.attr in ("setdefault", "get")


def _tensors(scene: Scene, site: Site, items: list[Any], is_an_item: bool) -> Iterator[Site]:
    """The parts of a stored expression that were tensors on the GPU, in every item."""
    source, node = site
    value = scene.stack.value_of(site)
    if value is not MISSING:
        is_inside = is_an_item or any(id(value) in below for below in _with_graphs(scene, items))
        if _is_a_gpu_tensor(value) and (is_inside or not items):
            yield site
    elif isinstance(node, ast.Tuple | ast.List | ast.Dict) and is_an_item:
        parts = node.values if isinstance(node, ast.Dict) else node.elts
        if all(len(items_of(item)) == len(parts) for item in items):
            for position, part in enumerate(parts):
                column = [items_of(item)[position] for item in items]
                yield from _tensors(scene, Site(source, part), column, True)
    elif items and all(map(_is_a_gpu_tensor, items)) and not isinstance(node, ast.Starred):
        are_rows = all(id(item) in scene.snapshot.index.base_of for item in items)
        is_a_list = isinstance(node, ast.ListComp | ast.GeneratorExp | ast.Constant | ast.Name)
        splits = isinstance(node, ast.Call) and called_name(node) in ("split", "chunk", "unbind")
        is_rows = are_rows and not is_a_list and not splits and _is_extending(site)
        if (is_an_item and not isinstance(node, ast.Constant)) or is_rows:
            yield site


def _is_extending(site: Site) -> bool:
    call = site.source.parents[site.node]
    return isinstance(call, ast.Call) and called_name(call) == "extend"


def _with_graphs(scene: Scene, items: list[Any]) -> list[set[int]]:
    return [scene.graph.below(map(id, items[-2:]), avoid=scene.graph.autograd_nodes)]


def _is_shared_with_numbers(scene: Scene, node: int, sites: list[Site]) -> bool:
    """A method serves every instance of its class, and another one may be given plain numbers."""
    owner = _owner(scene, node)
    in_a_method = any(isinstance(n, ast.ClassDef) for s, part in sites for n in s.around(part))
    if owner is None or not in_a_method:
        return False
    names = [name for name, value in own_attributes(owner).items() if id(value) == node]
    twins = [each for each in scene.snapshot.index.objects.values() if type(each) is type(owner)]
    values = [own_attributes(twin).get(name) for twin in twins for name in names]
    return any(is_a(item, float) for value in values for item in items_of(value)[-1:] or [value])


def _is_always_a_tensor(scene: Scene, grown: Grown, target: ast.expr) -> bool:
    sites = [site for site in scene.stack.flow.sites if site.node is target]
    return not _is_shared_with_numbers(scene, grown.node, sites)


def _owner(scene: Scene, node: int) -> Any:
    """The object that has a node as an attribute."""
    parent = scene.search.attribution.parent.get(node, 0)
    for candidate in (scene.snapshot.object(parent), _parent(scene, parent)):
        if any(id(value) == node for value in own_attributes(candidate).values()):
            return candidate
    return None


def _parent(scene: Scene, node: int) -> Any:
    return scene.snapshot.object(scene.search.attribution.parent.get(node, 0))


def _with_calls(sites: list[Site], calls: str) -> list[Splice]:
    splices = []
    for source, node in sites:
        is_detached = isinstance(node, ast.Call) and called_name(node) == "detach"
        if isinstance(node, ast.expr):
            splices += edits.add_calls(source, node, ".cpu()" if is_detached else calls)
    return splices


def _rounds_in_all(scene: Scene, grown: Grown) -> float:
    """Of the running loops that fill it. One that also makes the container anew does not count."""
    names, total = set().union(*_names_upwards(scene, grown.node)[:1]), 1.0
    loops = [(source, node) for source, node in scene.stack.running if isinstance(node, Loop)]
    inner = {place.source for call, place in scene.stack.users if call in scene.step.inner_calls}
    for source, loop in reversed(loops):
        if source in inner and any(loop in p.loops for p in _places_in_the_model(scene)):
            continue
        fresh = [n for n in ast.walk(loop) if isinstance(n, ast.Assign) and _empties(n, names)]
        if fresh:
            break
        is_counted = isinstance(loop, ast.For)
        total *= rounds.of(scene.stack.value_of, source, loop.iter) if is_counted else math.inf
        if (function := source.function_of(loop)) and any(
            isinstance(n, ast.Assign) and _empties(n, names) for n in ast.walk(function)
        ):
            if not any(isinstance(outer, Loop) for outer in source.around(loop)):
                break
    return total if total > 1 else scene.longest_loader


def _places_in_the_model(scene: Scene) -> list[Place]:
    return [call.place for call in scene.step.inner_calls if call.place]


def _empties(statement: ast.Assign, names: set[str]) -> bool:
    targets = {identifier(target) for target in unpacked(statement.targets[0])}
    return bool(targets & names) and not names & words_in(statement.value)


def _emptying(scene: Scene, containers: list[Grown]) -> Fix:
    """The steps that free what the failed run has put in, where the cell does not start afresh."""
    statements, commands = [], []
    for grown in containers:
        root, _ = scene.search.attribution.chain_to(grown.node)
        if not root.is_nameable or root.label in scene.stack.on_a_rerun.replaced:
            continue
        paths = [scene.search.attribution.paths_to(node)[-1] for node in grown.lists]
        lists = [scene.snapshot.object(node) for node in grown.lists]
        is_all_new = scene.under(lists) - scene.model_blocks.keys() <= scene.new and all(
            id(item) in scene.graph.parents for each in lists for item in items_of(each)
        )
        is_plain = all(type(each) in (list, dict) for each in lists) and all(p.code for p in paths)
        if lists and is_all_new and is_plain and not scene.trains:
            statements += [f"{path.code}.clear()" for path in paths]
        else:
            path = scene.search.attribution.paths_to(grown.node)[-1]
            verb = "detach" if _has_graphs(scene, grown) else "offload"
            commands.append(Command(verb, (path.text,)))
    return Fix(tuple(commands), tuple(statements)) if commands or statements else NO_STEPS


def _offloading_each_round(scene: Scene, grown: Grown) -> list[Splice]:
    """For items of any form. It searches the heap each time, so it suits only a few rounds."""
    cell, (root, _) = scene.stack.cell, scene.search.attribution.chain_to(grown.node)
    inside = scene.graph.blocks_of(scene.snapshot.below_in_python([grown.node]))
    if not (cell and cell.loops and root.is_nameable) or grown.count > _FEW_ROUNDS:
        return []
    path = scene.search.attribution.paths_to(grown.node)[-1]
    lasting = scene.under_variables(scene.stack.on_a_rerun.read - {root.label})
    if "._" in path.text or not inside.isdisjoint(lasting):
        return []
    code = scene.wording.code(Fix((Command("offload", (path.text,)),)))
    return edits.add_before(cell.source, cell.loops[0].body[0], code) or []


def _has_graphs(scene: Scene, grown: Grown) -> bool:
    inside = scene.snapshot.below_in_python([grown.node])
    return not scene.snapshot.index.tensors_with_graphs.isdisjoint(inside)


def _has_models(scene: Scene, grown: Grown) -> bool:
    return any(map(scene.snapshot.is_module, scene.snapshot.below_in_python([grown.node])))


def _is_a_gpu_tensor(value: Any) -> bool:
    reader = tensors.reader()
    return is_a(value, reader.tensor_type) and reader.card(value) is not None


def _is_on_the_gpu(scene: Scene, site: Site) -> bool:
    """A variable that has no value yet counts, unless it stands for a function."""
    source, node = site
    if isinstance(node, ast.Call) and called_name(node) in ("cuda", "to"):
        return True
    if isinstance(node, ast.keyword):
        return node.arg == "device"
    parent = source.parents.get(node)
    is_whole = not isinstance(parent, ast.Attribute) or scene.stack.value_of(site) is MISSING
    if not isinstance(node, ast.Name | ast.Attribute):
        return False
    value = scene.stack.value_of(site)
    if value is MISSING:
        return isinstance(node, ast.Name) and is_whole and _is_assigned_later(scene, site)
    has_the_attribute = isinstance(parent, ast.Attribute) and any(
        member.word == f".{parent.attr}" for member in members(value)
    )
    return id(value) in scene.graph.parents and not has_the_attribute


def _is_assigned_later(scene: Scene, site: Site) -> bool:
    """It may be on the GPU if what it is made from may be."""
    for source, node in scene.stack.flow.sites:
        if isinstance(node, ast.Assign) and identifier(site.node) in words_in(node.targets[0]):
            parts = [n for n in ast.walk(node.value) if identifier(n) != identifier(site.node)]
            values = [scene.stack.value_of(Site(source, part)) for part in parts]
            if {"cuda", "to", "device"} & words_in(node.value):
                return True
            if any(id(value) in scene.graph.parents for value in values):
                return True
    return False


def _gives_a_tensor(scene: Scene, place: Place, item: ast.expr) -> bool:
    if isinstance(item, ast.Call) and scene.step.model_call:
        layer = scene.stack.value_of(Site(place.source, item.func))
        while type(layer).__name__ == "Sequential" and len(layer):
            layer = layer[-1]
        if is_a(layer, tensors.reader().module_type):
            returned = type(layer).forward.__annotations__.get("return")
            return returned in (tensors.reader().plain_tensor_type, "Tensor", "torch.Tensor")
    word = called_name(item) if isinstance(item, ast.Call) else identifier(item)
    is_sliced = isinstance(item, ast.Subscript) and isinstance(item.slice, ast.Tuple)
    return word in _GIVE_A_TENSOR or is_sliced
