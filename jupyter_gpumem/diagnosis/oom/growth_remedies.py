"""Choose the change that makes a container keep less. It must never break the cell."""

import ast
import math
from functools import partial

from ...holders.members import members
from ...interpreter.objects import MISSING, is_a
from ...interpreter.source import Place, called_name, identifier, words_in
from ...machine import host_memory
from ...pytorch import tensors
from ...results.fixes import Command, Fix
from ..code import edits, loop_lengths as rounds
from ..code.edits import Splice
from ..code.flow import Site
from . import room, stores
from .findings import Proposal
from .growth_record import Grown
from .evidence import Scene

BACKWARD_IN_THE_LOOP = (
    "Take each step's gradients at once, with `backward()` in the loop. They add up the same."
)
_TO_THE_CPU = "Collect the results in CPU RAM."
_BY_HAND = (
    "Store each tensor with `.detach().cpu()`, and move it back with `.cuda()` where it is used."
)
_FEW_ROUNDS = 20
_GIVE_A_TENSOR = ("mean", "sum", "argmax", "softmax", "sigmoid", "flatten", "squeeze", "logits")


def for_a_container(grown: Grown, smaller: list[Grown]) -> Proposal:
    """The `smaller` ones follow it to the CPU, since labels are compared with predictions."""
    scene = grown.scene
    if grown.differentiations:
        return Proposal(grown.bytes, BACKWARD_IN_THE_LOOP)
    own_bytes = scene.size(scene.graph.blocks_of(grown.inside))
    growth = grown.rounds_in_all / min(grown.count, len(grown.blocks))
    is_nearly_all_graph = math.isinf(growth) and 20 * own_bytes < grown.bytes
    if grown.has_graphs and (own_bytes * growth < scene.room / 2 or is_nearly_all_graph):
        splices = stores.with_calls(stores.stored_in(grown), ".detach()")
        text = "Store the values with `.detach()`, which leaves their graphs behind."
        return Proposal(grown.bytes, text, splices, grown.emptying)
    if _fits_in_ram(grown.visible_bytes * growth):
        if proposal := _in_ram(grown, smaller):
            return proposal
    elif math.isfinite(growth):
        text = "Store less, or write it to disk. All of it would not fit in CPU RAM either."
        return Proposal(grown.bytes, text)
    if any(map(scene.snapshot.is_module, grown.inside)):
        text = "When you are done with a model, call `.cpu()` on it, and drop its optimizer."
        return Proposal(grown.bytes, text)
    if 4 * grown.visible_bytes < own_bytes:
        return Proposal(grown.bytes, "Store a `.clone()` of each slice.")
    return Proposal(grown.bytes, _BY_HAND)


def for_a_comprehension(scene: Scene, place: Place, amount: int, count: int) -> Proposal | None:
    """No item is left to look at, so its code must show that it is a tensor.

    It gives None if a backward pass needs the items.
    """
    lists = [node for node in place.nodes if isinstance(node, ast.ListComp)]
    starts = [Site(place.source, node) for node in lists or place.calls()]
    if scene.trains and scene.stack.flow.differentiations(starts, scene.step.library_trains):
        return None
    if len(lists) == 1 and scene.step.model_call and _gives_a_tensor(scene, place, lists[0].elt):
        sources = [generator.iter for generator in lists[0].generators]
        in_all = math.prod(rounds.of(scene.stack.value_of, place.source, each) for each in sources)
        if _fits_in_ram(amount / count * in_all) and not _meets_the_gpu(scene, starts):
            calls = ".detach().cpu()" if scene.failure.request.grad_enabled else ".cpu()"
            return Proposal(amount, _TO_THE_CPU, edits.add_calls(place.source, lists[0].elt, calls))
    return Proposal(amount, _BY_HAND)


def _fits_in_ram(amount: float) -> bool:
    """Joining the parts at the end takes as much again."""
    return amount < host_memory.available().bytes / 2


def _in_ram(grown: Grown, smaller: list[Grown]) -> Proposal | None:
    stored = stores.stored_in(grown)
    followers = [each for each in smaller if stored and stores.stored_in(each)]
    followers = [each for each in followers if not each.differentiations]
    for moving in ([grown], [grown, *followers]):
        sites = [site for each in moving for site in stores.stored_in(each)]
        if _meets_the_gpu(grown.scene, sites + [m for each in moving for m in each.mentions]):
            continue
        steps = room.merged(each.emptying for each in moving)
        if stored:
            splices = stores.with_calls(sites, ".detach().cpu()" if grown.has_graphs else ".cpu()")
            return Proposal(grown.bytes, _TO_THE_CPU, splices, steps)
        if splices := _offloading_in_each_round(grown):
            return Proposal(
                grown.bytes,
                "Move what it has collected to CPU RAM, each time round the loop.",
                splices,
                steps,
            )
    return None


def _offloading_in_each_round(grown: Grown) -> list[Splice]:
    """It suits items of any form. It searches the heap each time, so the rounds must be few."""
    scene, cell, root = grown.scene, grown.scene.stack.cell, grown.root
    if not (cell and cell.loops and root.is_nameable) or grown.count > _FEW_ROUNDS:
        return []
    lasting = scene.under_variables(scene.stack.on_a_rerun.read - {root.label})
    if "._" in grown.path.text or not lasting.isdisjoint(scene.graph.blocks_of(grown.inside)):
        return []
    code = scene.wording.code(Fix((Command("offload", (grown.path.text,)),)))
    return edits.add_before(cell.source, cell.loops[0].body[0], code) or []


def _meets_the_gpu(scene: Scene, starts: list[Site]) -> bool:
    return scene.stack.flow.meets_the_gpu(starts, partial(_is_on_the_gpu, scene))


def _is_on_the_gpu(scene: Scene, site: Site) -> bool:
    source, node = site
    if isinstance(node, ast.Call):
        return called_name(node) in ("cuda", "to")
    if isinstance(node, ast.keyword):
        return node.arg == "device"
    if not isinstance(node, ast.Name | ast.Attribute):
        return False
    value, parent = scene.stack.value_of(site), source.parents[node]
    if value is MISSING:
        return _will_be_on_the_gpu(scene, identifier(node))
    if isinstance(parent, ast.AugAssign) and is_a(value, list):
        return False
    word = f".{parent.attr}" if isinstance(parent, ast.Attribute) else None
    if word and any(member.word == word for member in members(value)):
        return False  # That attribute's own value decides.
    return id(value) in scene.graph.parents


def _will_be_on_the_gpu(scene: Scene, name: str) -> bool:
    """For a variable that has no value yet: it may be there if what it is made from is."""
    for source, node in scene.stack.flow.sites:
        if isinstance(node, ast.Assign) and name in words_in(node.targets[0]):
            if not words_in(node.value).isdisjoint(("cuda", "to", "device")):
                return True
            values = [value for code, value in scene.stack.values_in(source, node) if code != name]
            if any(id(value) in scene.graph.parents for value in values):
                return True
    return False


def _gives_a_tensor(scene: Scene, place: Place, item: ast.expr) -> bool:
    reader = tensors.reader()
    if not isinstance(item, ast.Call):
        is_sliced = isinstance(item, ast.Subscript) and isinstance(item.slice, ast.Tuple)
        return is_sliced or identifier(item) in _GIVE_A_TENSOR
    layer = scene.stack.value_of(Site(place.source, item.func))
    while type(layer).__name__ == "Sequential" and len(layer):
        layer = layer[-1]
    if not is_a(layer, reader.module_type):
        return called_name(item) in _GIVE_A_TENSOR
    returned = type(layer).forward.__annotations__.get("return")
    return returned in (reader.plain_tensor_type, "Tensor", "torch.Tensor")
