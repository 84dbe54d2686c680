"""Check whether the batch is too large, and gather what `fix` needs to find a smaller one."""

import re
from collections import Counter
from collections.abc import Iterable

from ...interpreter.objects import own_attributes
from ...interpreter.source import SourceLine, words_in
from ...pytorch import models, tensors
from ...results.holders import GRAPH, OPTIMIZER_STATE, TENSORS
from ..code import batch_size
from ..code.flow import Site, calls_in, sites_in
from ..code.history import History, Statement
from . import library_settings, messages, request, stores, weights
from .evidence import Evidence
from .findings import Batch, Finding, Proposal, advice_last
from .step import tensors_in

_MOST_LENGTHS = 4
_CHECKPOINTS = re.compile(r"\bcheckpoint(_sequential)?\b|gradient_checkpointing")


def too_large(evidence: Evidence, history: History) -> list[Finding]:
    need = evidence.activations + evidence.requested
    if not evidence.step.models or need < evidence.capacity / 10:
        return []
    batch = describe(evidence, history)
    if batch:
        return [_many_samples(evidence, batch, need // 2, _lighter_steps(evidence, need))]
    if evidence.step.model_call or evidence.trains or evidence.needed[GRAPH] > need / 4:
        return [_one_sample(evidence, need)]
    return []


def describe(evidence: Evidence, history: History) -> Batch | None:
    """Return None if the step shows no batch of more than one sample."""
    stack = evidence.stack
    lengths = _possible_lengths(evidence)
    providers = history.providers(stack.on_a_rerun.mentioned, with_training=False)
    sites = list(dict.fromkeys(stack.flow.sites + _sites_of(providers)))
    typed = batch_size.find(sites, stack.running, lengths, evidence.trains)
    length = 0
    if typed:
        length = typed.length
    elif evidence.step.model_call and lengths:
        length = lengths[0]
    if length < 2:
        return None

    obstacle = ""
    if typed:
        direct = []
        for provider in providers:
            if provider.assigns & stack.on_a_rerun.read:
                direct.append(provider)
        nearby = stack.flow.sites + _sites_of(direct)
        obstacle = batch_size.obstacle(nearby, stack.running, typed, evidence.trains)
    outside_the_model = evidence.unclaimed.keys() - evidence.graph.blocks_of(evidence.in_the_model)
    return Batch(
        length=length,
        typed=typed,
        estimate=_estimate(evidence, length),
        trains=evidence.trains,
        grad_enabled=evidence.failure.request.grad_enabled,
        autocast=evidence.failure.request.autocast,
        missing_state=_missing_state(evidence),
        held_elsewhere=evidence.bytes_by_role(outside_the_model - evidence.gone)[GRAPH],
        obstacle=obstacle,
        calls_left=_calls_left(evidence),
        accumulation=library_settings.accumulation(evidence),
    )


def _sites_of(statements: Iterable[Statement]) -> list[Site]:
    return sites_in(Site(statement.cell, statement.node) for statement in statements)


def _one_sample(evidence: Evidence, need: int) -> Finding:
    shape = evidence.step.input_shape
    text = messages.SMALLER_INPUTS if shape else messages.SMALLER_BATCH_OR_INPUTS
    proposals = advice_last([Proposal(need // 2, text), *_lighter_steps(evidence, need)])
    headline = messages.activations_do_not_fit(shape, need)
    return Finding(headline, proposals, notes=request.what_it_was_for(evidence))


def _many_samples(evidence: Evidence, batch: Batch, saves: int, others: list[Proposal]) -> Finding:
    one_at_a_time = library_settings.that_save(evidence, "all samples but one", saves)
    smaller_batch = Proposal(saves, _how_to_shrink(batch), batch=batch)
    smaller_inputs = Proposal(saves, messages.SMALLER_INPUTS)
    proposals = advice_last([*one_at_a_time, smaller_batch, *others])
    shape = evidence.step.input_shape

    activations = request.longer_than_the_last(evidence)
    if activations:
        proposals.insert(1 if batch.typed else 0, smaller_inputs)
        notes = [messages.activation_shapes(*activations)]
        return Finding(messages.longer_batch(shape), proposals, notes=notes)

    notes = request.what_it_was_for(evidence)
    if notes:
        proposals.insert(1, smaller_inputs)
    sample_shape: tuple[int, ...] = ()
    if shape[:1] == (batch.length,):
        sample_shape = shape[1:]
    headline = messages.batch_too_large(_name_of(evidence, batch), sample_shape)
    return Finding(headline, proposals, notes=notes)


def _name_of(evidence: Evidence, batch: Batch) -> str:
    """Give the batch's size, with where it was typed or the variable that goes in whole."""
    if batch.typed:
        number = batch.typed.numbers[0]
        place = SourceLine(number.source, number.node.lineno)
        return messages.typed_batch(number.value, number.label, place)
    for place in evidence.step.outer_places:
        for code, value in evidence.stack.values_in(place.source, place.statement):
            if _shape_of(value)[:1] == (batch.length,):
                return messages.whole_variable(batch.length, code)
    return f"{batch.length:,}"


def _shape_of(value: object) -> tuple[int, ...]:
    """Anything but a tensor has the empty shape."""
    for tensor in tensors_in([value], depth=0):
        return tensors.reader().shape(tensor)
    return ()


def _how_to_shrink(batch: Batch) -> str:
    if batch.typed and batch.trains and batch.accumulation:
        return messages.smaller_batch_with(batch.accumulation)
    if batch.typed:
        return messages.SMALLER_BATCH
    if batch.trains:
        return messages.TRAIN_ON_PARTS
    return messages.RUN_ON_PARTS


def _lighter_steps(evidence: Evidence, need: int) -> list[Proposal]:
    """Propose the ways to keep fewer activations that are not in use already."""
    stack = evidence.stack
    proposals = library_settings.that_save(evidence, "activations", need // 2)
    words = " ".join([*stack.flow.words, *(call.name for call in stack.calls)])
    if evidence.trains and not evidence.step.library_trains and not _CHECKPOINTS.search(words):
        proposals.append(Proposal(need // 2, messages.CHECKPOINT))
    has_autocast = evidence.failure.request.autocast or "autocast" in words
    if not has_autocast and not weights.are_in_half_precision(evidence):
        proposals += library_settings.that_save(evidence, "precision", need // 3)[:1]
    return proposals


def _possible_lengths(evidence: Evidence) -> list[int]:
    """List what the batch's length may be, with the likeliest first."""
    call = evidence.step.model_call
    if call is None:
        return _common_lengths(evidence)
    arguments = call.locals.get("args", ())
    if arguments and _is_a_list_of_images(arguments[0]):  # A detection model takes such a list.
        return [len(arguments[0])]
    for shape in map(tensors.reader().shape, evidence.step.inputs):
        if len(shape) < 2:
            continue
        for _, layer in models.layers(call.owner):
            if own_attributes(layer).get("batch_first") is False:
                return [shape[0], shape[1]]
        return [shape[0]]
    return _common_lengths(evidence)


def _is_a_list_of_images(value: object) -> bool:
    if type(value) is not list or len(value) < 2:
        return False
    return set(map(len, map(_shape_of, value))) == {3}


def _common_lengths(evidence: Evidence) -> list[int]:
    """Without a model's input to go by, take the first dimensions of the step's own tensors."""
    snapshot = evidence.snapshot
    block_of = evidence.graph.block_of
    candidates = []
    for node in sorted(block_of.keys() & snapshot.index.tensors):
        role = evidence.search.attribution.role.get(node)
        if block_of[node] in evidence.new and role in (GRAPH, TENSORS):
            candidates.append(snapshot.object(node))
    candidates += tensors_in(evidence.step.values)
    counts: Counter[int] = Counter()
    for tensor in candidates:
        if block_of.get(id(tensor)) not in evidence.model_blocks:
            counts.update(tensors.reader().shape(tensor)[:1])
    return [length for length, _ in counts.most_common(_MOST_LENGTHS)]


def _missing_state(evidence: Evidence) -> int:
    """Return the bytes of optimizer state that are yet to be allocated."""
    if not evidence.trains:
        return 0
    present = models.total_bytes(filter(stores.is_a_gpu_tensor, evidence.step.optimizer_state))
    expected = max(evidence.step.optimizer_use.state, evidence.needed[OPTIMIZER_STATE])
    return max(0, expected - present)


def _estimate(evidence: Evidence, length: int) -> int:
    spare = evidence.capacity - evidence.fixed_need
    if evidence.trains:  # The optimizer's temporaries come after the activations have gone.
        spare += evidence.step.optimizer_use.temporary
    return max(1, min(length // 2, length * spare // activations_at_the_peak(evidence)))


def activations_at_the_peak(evidence: Evidence) -> int:
    """Estimate them for the whole step. A large tensor usually leads to two more of its size."""
    if evidence.step.loads_weights:
        return evidence.requested
    return int(evidence.activations / _progress(evidence)) + 3 * evidence.requested


def _progress(evidence: Evidence) -> float:
    """A graph grows with each layer, so the share of the layers that have run tells its size."""
    step = evidence.step
    if not step.model_call or not evidence.trains:
        return 1.0
    running = {id(call.owner) for call in step.inner_calls}
    count = reached = 0
    for count, (_, layer) in enumerate(models.layers(step.model_call.owner), start=1):
        if id(layer) in running:
            reached = count
    if reached <= 1:  # The failure is in the model's own code, which tells nothing.
        return 0.5
    return reached / count


def _calls_left(evidence: Evidence) -> int:
    """A contrastive or a siamese step calls its model again before the backward pass."""
    step = evidence.step
    if not step.outer_places or not evidence.trains or not step.model_call:
        return 1
    place = step.outer_places[-1]
    count = 0
    for statement in place.source.rest_of_the_block(place.statement):
        for call in calls_in(statement):
            if evidence.stack.value_of(Site(place.source, call.func)) is step.model_call.owner:
                count += 1
        if "backward" in words_in(statement):
            break
    return max(1, count)
