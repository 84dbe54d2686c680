"""Choose the change that makes a container keep less. The change must never break the cell."""

import ast
import math
from collections import deque
from collections.abc import Sequence
from functools import partial
from types import CodeType

from ...holders.members import members
from ...holders.removals import is_metric
from ...interpreter.objects import MISSING, is_a
from ...interpreter.source import SourceLine, called_name, identifier, words_in
from ...machine import host_memory
from ...pytorch import tensors
from ...results.fixes import Command, Fix
from ..code import edits
from ..code.edits import Splice
from ..code.flow import Site
from ..code.loop_lengths import LoopLengths
from . import messages, room, stores
from .evidence import Evidence
from .findings import Proposal
from .growth_record import Growth, name_of

_FEW_ITERATIONS = 20
_GIVE_A_TENSOR = ("mean", "sum", "argmax", "softmax", "sigmoid", "flatten", "squeeze", "logits")


def for_a_container(growth: Growth, small: list[Growth]) -> list[Proposal]:
    """The `small` containers may follow it to the CPU, as labels must follow predictions."""
    proposals = _for_a_metric(growth) or [_storing_less(growth, small), *_for_a_deque(growth)]
    if not is_filled_by_hooks(growth):
        return proposals
    if _hooks_are_forgotten(growth):
        removal = Fix((), _hook_removal(growth.evidence, _places_of(growth)))
        steps = room.merged([removal, growth.emptying])
        removing = Proposal(growth.bytes, messages.REMOVE_HOOKS, steps=steps, steps_suffice=True)
        proposals.insert(0, removing)
    else:
        proposals.insert(1, Proposal(growth.bytes, messages.REMOVE_HOOKS_BY_HAND))
    return proposals


def for_a_comprehension(
    evidence: Evidence, place: SourceLine, amount: int, count: int
) -> Proposal | None:
    """Return None if a backward pass needs the items."""
    lists = []
    for node in place.nodes:
        if isinstance(node, ast.ListComp):
            lists.append(node)
    starts = [Site(place.source, node) for node in lists or place.calls()]
    flow = evidence.stack.flow
    if evidence.trains and flow.backward_passes(starts, evidence.step.library_trains):
        return None
    by_hand = Proposal(amount, messages.STORE_BY_HAND)
    if len(lists) != 1 or not evidence.step.model_call:
        return by_hand
    item = lists[0].elt
    if not _gives_a_tensor(evidence, place, item):
        return by_hand
    lengths = LoopLengths(place.source, evidence.stack.value_of)
    final_count = math.prod(lengths.of_iterable(loop.iter) for loop in lists[0].generators)
    if not _fits_in_ram(amount / count * final_count) or _meets_a_gpu_tensor(evidence, starts):
        return by_hand
    calls = _calls_to_the_cpu(evidence.failure.request.grad_enabled)
    return Proposal(amount, messages.STORE_ON_THE_CPU, edits.add_calls(place.source, item, calls))


def _for_a_metric(growth: Growth) -> list[Proposal]:
    evidence = growth.evidence
    _, chain = evidence.search.attribution.chain_to(growth.node)
    for node in reversed(chain):
        if is_metric(evidence.snapshot.object(node)):
            return [Proposal(growth.bytes, messages.compute_on_cpu(name_of(evidence, node)))]
    return []


def _for_a_deque(growth: Growth) -> list[Proposal]:
    queue = growth.value
    if type(queue) is not deque or not queue.maxlen or growth.has_graphs:
        return []
    return [Proposal(growth.bytes // 5, messages.lower_maxlen(queue.maxlen, len(queue) * 4 // 5))]


def _storing_less(growth: Growth, small: list[Growth]) -> Proposal:
    evidence = growth.evidence
    if growth.backward_passes:
        return Proposal(growth.bytes, messages.BACKWARD_IN_THE_LOOP)
    without_graphs = evidence.size(evidence.graph.blocks_of(growth.inside))
    # The container will be this many times as large when its loops have ended.
    factor = growth.total_iterations / min(growth.count, len(growth.blocks))
    fits_without_graphs = without_graphs * factor < evidence.capacity / 2
    is_nearly_all_graph = math.isinf(factor) and without_graphs < growth.bytes / 20
    if growth.has_graphs and (fits_without_graphs or is_nearly_all_graph):
        splices = stores.with_calls(stores.stored_in(growth), ".detach()")
        return Proposal(growth.bytes, messages.STORE_DETACHED, splices, growth.emptying)
    if _fits_in_ram(growth.visible_bytes * factor):
        proposal = _storing_in_ram(growth, small)
        if proposal:
            return proposal
    elif math.isfinite(factor):
        return Proposal(growth.bytes, messages.STORE_LESS)
    if any(map(evidence.snapshot.is_module, growth.inside)):
        return Proposal(growth.bytes, messages.MOVE_FINISHED_MODELS)
    if growth.visible_bytes < without_graphs / 4:
        return Proposal(growth.bytes, messages.STORE_CLONES)
    return Proposal(growth.bytes, messages.STORE_BY_HAND)


def _fits_in_ram(amount: float) -> bool:
    """Only half of the RAM counts, since joining the parts at the end takes as much again."""
    return amount < host_memory.available().bytes / 2


def _calls_to_the_cpu(has_graphs: bool) -> str:
    return ".detach().cpu()" if has_graphs else ".cpu()"


def _storing_in_ram(growth: Growth, small: list[Growth]) -> Proposal | None:
    """Move the container alone if that is safe, and otherwise with the small ones."""
    is_editable = bool(stores.stored_in(growth))
    followers = []
    for other in small:
        if is_editable and stores.stored_in(other) and not other.backward_passes:
            followers.append(other)
    for moving in ([growth], [growth, *followers]):
        stored = []
        mentions = []
        for container in moving:
            stored += stores.stored_in(container)
            mentions += container.mentions
        if _meets_a_gpu_tensor(growth.evidence, stored + mentions):
            continue
        steps = room.merged(container.emptying for container in moving)
        if is_editable:
            splices = stores.with_calls(stored, _calls_to_the_cpu(growth.has_graphs))
            return Proposal(growth.bytes, messages.STORE_ON_THE_CPU, splices, steps)
        splices = _offloading_in_the_loop(growth)
        if splices:
            return Proposal(growth.bytes, messages.OFFLOAD_IN_THE_LOOP, splices, steps)
    return None


def _offloading_in_the_loop(growth: Growth) -> list[Splice]:
    """`offload` suits items of any form, but it searches the heap, so the loop must be short."""
    evidence = growth.evidence
    cell = evidence.stack.cell
    if not cell or not cell.loops or not growth.root.is_nameable:
        return []
    if growth.count > _FEW_ITERATIONS or "._" in growth.path.text:
        return []
    needed = evidence.blocks_under_variables(evidence.stack.on_a_rerun.read - {growth.root.label})
    if not needed.isdisjoint(evidence.graph.blocks_of(growth.inside)):
        return []
    code = evidence.wording.code(Fix((Command("offload", (growth.path.text,)),)))
    return edits.add_before(cell.source, cell.loops[0].body[0], code)


def _meets_a_gpu_tensor(evidence: Evidence, starts: list[Site]) -> bool:
    return evidence.stack.flow.meets_gpu_tensor(starts, partial(_is_on_the_gpu, evidence))


def _is_on_the_gpu(evidence: Evidence, site: Site) -> bool:
    source, node = site
    if isinstance(node, ast.Call):
        return called_name(node) in ("cuda", "to")
    if isinstance(node, ast.keyword):
        return node.arg == "device"
    if not isinstance(node, ast.Name | ast.Attribute):
        return False
    value = evidence.stack.value_of(site)
    if value is MISSING:
        return _will_be_on_the_gpu(evidence, identifier(node))
    parent = source.parents[node]
    if isinstance(parent, ast.AugAssign) and is_a(value, list):
        return False
    if isinstance(parent, ast.Attribute):
        for member in members(value):
            if member.word == f".{parent.attr}":
                return False  # That attribute's own value decides.
    return evidence.leads_to_the_gpu(value)


def _will_be_on_the_gpu(evidence: Evidence, name: str) -> bool:
    """A variable that has no value yet may be on the GPU if what it is made from is."""
    for source, node in evidence.stack.flow.sites:
        if not isinstance(node, ast.Assign) or name not in words_in(node.targets[0]):
            continue
        if not words_in(node.value).isdisjoint(("cuda", "to", "device")):
            return True
        for code, value in evidence.stack.values_in(source, node):
            if code != name and evidence.leads_to_the_gpu(value):
                return True
    return False


def _gives_a_tensor(evidence: Evidence, place: SourceLine, item: ast.expr) -> bool:
    """A comprehension leaves no item to look at, so its code must show that it gives tensors."""
    if not isinstance(item, ast.Call):
        is_sliced = isinstance(item, ast.Subscript) and isinstance(item.slice, ast.Tuple)
        return is_sliced or identifier(item) in _GIVE_A_TENSOR
    reader = tensors.reader()
    layer = evidence.stack.value_of(Site(place.source, item.func))
    while type(layer).__name__ == "Sequential" and len(layer):
        layer = layer[-1]
    if not is_a(layer, reader.module_type):
        return called_name(item) in _GIVE_A_TENSOR
    returned = type(layer).forward.__annotations__.get("return")
    return returned in (reader.plain_tensor_type, "Tensor", "torch.Tensor")


def is_filled_by_hooks(growth: Growth) -> bool:
    return bool(_hooks_at(growth.evidence, _places_of(growth)))


def removal_of_edited_hooks(
    evidence: Evidence, splices: Sequence[Splice]
) -> tuple[str, ...] | None:
    """An edited hook is registered beside the old one, so return statements that remove that.

    Return None if the old one cannot be removed, or the new one would not be registered.
    """
    places = {SourceLine(splice.source, splice.line) for splice in splices}
    if not _hooks_at(evidence, places):
        return ()
    for place in places:
        if "register_forward_hook" not in place.source.text:
            return None
    return _hook_removal(evidence, places) or None


def _hooks_are_forgotten(growth: Growth) -> bool:
    """A cell that trains, and never mentions what the hooks collect, has no use for them."""
    evidence = growth.evidence
    cell = evidence.stack.cell
    if not cell or not evidence.trains or not _hook_removal(evidence, _places_of(growth)):
        return False
    words = evidence.stack.flow.words_behind(cell.source.tree)
    return words.isdisjoint({*growth.names, growth.root.label, "register_forward_hook"})


def _places_of(growth: Growth) -> set[SourceLine]:
    return {SourceLine(source, getattr(node, "lineno", 0)) for source, node in growth.mentions}


def _hooks_at(evidence: Evidence, places: set[SourceLine]) -> list[CodeType]:
    hooks = []
    for hook in evidence.step.forward_hooks:
        if evidence.stack.places_of(hook) & places:
            hooks.append(hook)
    return hooks


def _hook_removal(evidence: Evidence, places: set[SourceLine]) -> tuple[str, ...]:
    """The statement removes all of the model's hooks, so there is none if some must stay."""
    model = evidence.code_for(evidence.step.main_model)
    if not model or len(_hooks_at(evidence, places)) < len(evidence.step.forward_hooks):
        return ()
    return (f"for layer in {model}.modules(): layer._forward_hooks.clear()",)
