"""Check what does not shrink with the batch: the weights, their training, and data on the GPU."""

from collections.abc import Iterator

from ...interpreter.objects import own_attributes
from ...pytorch import models, tensors
from ...pytorch.stacks import Phase
from ...results.holders import GRAPH, MODEL_ROLES
from . import library_settings, messages
from .evidence import INPUTS, Evidence
from .findings import Finding, Proposal, Spilling, advice_last
from .growth_record import name_of

_USABLE = 0.95  # The allocator's rounding and the libraries' workspaces take the rest.
_MOST_OF_THE_GPU = 0.6
_MOST_OF_THE_WEIGHTS = 0.7


def data_on_the_gpu(evidence: Evidence) -> Iterator[Finding]:
    """Find a variable that has most of the GPU, although the step takes only parts of it."""
    step = evidence.step
    if not step.models or step.phase is Phase.LOADING:
        return
    if max(map(tensors.reader().visible_bytes, step.inputs), default=0) > evidence.capacity / 4:
        return
    for share in evidence.search.attribution.shares:
        if not share.root.is_nameable:
            continue
        amount = 0
        for role, own_amount in evidence.bytes_by_role(share.blocks).items():
            if role not in (*MODEL_ROLES, GRAPH):
                amount += own_amount
        if amount > evidence.capacity * _MOST_OF_THE_GPU:
            name = name_of(evidence, share.nodes[1])
            headline = messages.data_takes(name, amount, evidence.capacity - amount)
            yield Finding(headline, [Proposal(amount, messages.keep_data_in_ram(name))])


def do_not_fit(evidence: Evidence) -> Iterator[Finding]:
    step = evidence.step
    use = step.optimizer_use
    has_few_activations = evidence.activations - use.temporary < evidence.capacity / 10
    optimizer_fills_it = step.phase is Phase.OPTIMIZER and has_few_activations
    if step.reads_a_checkpoint:
        proposal = Proposal(evidence.activations + evidence.requested, messages.MAP_LOCATION)
        yield Finding(messages.FILE_GOES_TO_THE_GPU, [proposal], spilling=Spilling.IS_SECOND_BEST)
    elif step.loads_weights:
        may_be_more = evidence.fixed_need <= evidence.capacity
        headline = messages.weights_do_not_fit(evidence.weights, may_be_more)
        yield _finding(evidence, headline, _smaller_weights(evidence))
    elif evidence.trains and (evidence.fixed_need > evidence.capacity or optimizer_fills_it):
        need = evidence.fixed_need - evidence.needed[INPUTS]
        headline = messages.training_does_not_fit(use.name, bool(use.state), need)
        yield _finding(evidence, headline, _cheaper_training(evidence))


def are_in_half_precision(evidence: Evidence) -> bool:
    weights = evidence.step.weights
    return bool(weights) and tensors.reader().element_size(weights[0]) <= 2


def _finding(evidence: Evidence, headline: str, proposals: list[Proposal]) -> Finding:
    notes = []
    layer = _dominant_layer(evidence)
    if layer:
        name, share = layer
        notes.append(headline[0].upper() + headline[1:])
        headline = messages.one_layer(name, share)
        shrinking = Proposal(int(evidence.fixed_need * share), messages.shrink_layer(name))
        proposals = advice_last([shrinking, *proposals])
    if evidence.needed[INPUTS] > evidence.capacity / 4:
        notes.append(messages.share_the_gpu(evidence.needed[INPUTS]))
    return Finding(headline, proposals, notes=notes)


def _dominant_layer(evidence: Evidence) -> tuple[str, float] | None:
    """If one of several layers has most of the weights, return its name and its share."""
    layers = []
    for model in evidence.step.models:
        for name, layer in models.layers(model):
            if name:  # The model itself has none.
                layers.append((name, layer))
    if len(layers) < 2:
        return None
    total = max(1, evidence.weights)
    for name, layer in layers:
        parameters = own_attributes(layer).get("_parameters", {}).values()
        share = models.total_bytes(weight for weight in parameters if weight is not None) / total
        if share > _MOST_OF_THE_WEIGHTS:
            return name, share
    return None


def _smaller_weights(evidence: Evidence) -> list[Proposal]:
    half = evidence.weights // 2
    proposals = library_settings.that_save(evidence, "resident weights", evidence.weights)
    half_would_fit = evidence.fixed_need - half * _USABLE <= evidence.capacity
    if half_would_fit and not are_in_half_precision(evidence):
        if evidence.stack.has("from_pretrained"):
            proposals.append(Proposal(half, messages.LOAD_IN_HALF))
        else:
            proposals.append(Proposal(half, messages.CALL_HALF))
    proposals += library_settings.that_save(evidence, "weights", half)
    return [*proposals, Proposal(half, messages.SMALLER_MODEL)]


def _cheaper_training(evidence: Evidence) -> list[Proposal]:
    use = evidence.step.optimizer_use
    excess = evidence.fixed_need - evidence.capacity * _USABLE
    proposals = []
    if use.temporary and use.temporary >= excess:
        proposals += library_settings.that_save(evidence, "temporaries", use.temporary)
    if use.state and use.state + use.temporary >= excess:
        proposals += library_settings.that_save(evidence, "state", use.state + use.temporary)[:1]
    return [*proposals, Proposal(evidence.fixed_need - evidence.weights, messages.TRAIN_FEWER)]
