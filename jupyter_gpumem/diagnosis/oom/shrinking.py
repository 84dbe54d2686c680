"""Remedies that make the step itself need less. What they save is an estimate."""

import ast
from collections.abc import Iterator

from ...results.diagnoses import Remedy
from ...results.holders import PARAMETERS
from ...units import size
from ..code import edits
from ..code.source import Place, called_name
from .evidence import Evidence

_USABLE = 0.95  # the allocator's rounding and the libraries' workspaces take the rest
_MAY_NOT_DO = " By itself that may not be enough."


def weights_do_not_fit(evidence: Evidence) -> bool:
    """Even on an empty card, and with a batch of one."""
    step = evidence.step
    if step.phase == "backward" and step.optimizer is None:
        return 2 * evidence.surplus.needed.get(PARAMETERS, 0) > evidence.room
    if step.trains and evidence.fixed_need > evidence.room:
        return True
    # The batch's outputs may be what is in the optimizer's way.
    temporary = step.optimizer.temporary if step.optimizer else 0
    return step.phase == "optimizer" and evidence.working - temporary < evidence.room / 10


def remedies(evidence: Evidence) -> Iterator[Remedy]:
    phase = evidence.step.phase
    if phase == "checkpoint":
        yield _read_onto_the_cpu(evidence)
    elif phase == "loading":
        yield from _smaller_weights(evidence)
    elif weights_do_not_fit(evidence):
        yield from _cheaper_training(evidence)
    elif phase == "other" and not _follows_the_batch(evidence):
        yield _in_parts(evidence)
    else:
        yield from (each for each in _smaller_step(evidence) if each.text)


def _follows_the_batch(evidence: Evidence) -> bool:
    """Whether work outside the model is a part of its step, as a loss or the next batch is."""
    step = evidence.step
    is_repeated = step.place is not None and bool(step.place.loops or step.place.function)
    has_graph = evidence.surplus.new_graph > evidence.working / 4
    return evidence.dialect.runs_the_loop or has_graph or (is_repeated and step.weights > 0)


def no_grad(evidence: Evidence) -> Iterator[Remedy]:
    step, surplus = evidence.step, evidence.surplus
    if step.trains or not step.builds_a_graph or evidence.dialect.runs_the_loop:
        return
    saves = surplus.new_graph + sum(n for pile, n in surplus.piles if pile.is_graph)
    place = step.cell or step.place
    if place and place.statements and saves > (evidence.working + evidence.requested) / 5:
        start = Place(place.source, (place.loops or place.statements[-1:])[0].lineno)
        change = f"Put the statement on {start} under `with torch.no_grad():`"
        why = ", unless a later cell calls `backward()`. It keeps activations for that."
        if step.in_eval_mode:
            why = ". It keeps activations for a backward pass, although the model is in eval mode."
        yield Remedy(saves, change + why)


def _read_onto_the_cpu(evidence: Evidence) -> Remedy:
    place, saves = evidence.step.place, evidence.working + evidence.requested
    change = 'Read the file with `map_location="cpu"`'
    for call in place.calls() if place else ():
        if place and called_name(call) in ("load", "load_file"):
            keyword = "map_location" if called_name(call) == "load" else "device"
            code = edits.with_keyword(place.source, call, keyword, '"cpu"')
            if len(call.args) == 1:
                change = edits.replace(place.source, call, code)
    return Remedy(
        saves, f"{change}. `load_state_dict` copies from the CPU, with no second copy on the card."
    )


def _smaller_weights(evidence: Evidence) -> Iterator[Remedy]:
    step = evidence.step
    half = max(step.weights, evidence.surplus.needed.get(PARAMETERS, 0)) // 2
    if not step.half_weights and evidence.fixed_need - half * _USABLE <= evidence.room:
        outcome = f": they then take {size(half)}" if step.weights_are_known else ""
        yield Remedy(
            half, f"{_in_half_precision(evidence)}, for weights in half precision{outcome}."
        )
    if step.is_transformers_model:
        yield Remedy(
            half,
            'Load it with `device_map="auto"`, which keeps what does not fit on the CPU, or '
            "quantised, with `quantization_config=BitsAndBytesConfig(load_in_4bit=True)`.",
        )
    else:
        yield Remedy(half, "Use a smaller or a quantised model, or spread it over several cards.")


def _in_half_precision(evidence: Evidence) -> str:
    place, argument = evidence.step.place, evidence.dialect.half_weights
    calls = place.calls() if place else []
    for call in calls:
        if not place or not isinstance(call.func, ast.Attribute):
            continue
        if call.func.attr in ("cuda", "to", "to_empty") and not argument:
            model = call.func.value
            return edits.replace(
                place.source, model, edits.with_calls(place.source, model, ".half()")
            )
        if call.func.attr == "from_pretrained" and argument:
            name, _, value = argument.partition("=")
            return edits.replace(
                place.source, call, edits.with_keyword(place.source, call, name, value)
            )
    return f"Use `{argument}`" if argument else "Make the model with `dtype=torch.float16`"


def _cheaper_training(evidence: Evidence) -> Iterator[Remedy]:
    step, dialect, room = evidence.step, evidence.dialect, evidence.room * _USABLE
    use, need = step.optimizer, evidence.fixed_need
    if use and use.temporary and need - use.temporary <= room and dialect.one_weight_at_a_time:
        why = f"{use.name} otherwise takes {size(use.temporary)} more, to step all weights at once."
        yield Remedy(use.temporary, f"{dialect.one_weight_at_a_time} {why}")
    if use and use.state and need - use.temporary - use.state <= room and dialect.leaner_optimizer:
        why = f"{use.name}'s state takes {size(use.state)}."
        yield Remedy(use.state + use.temporary, f"{dialect.leaner_optimizer} {why}")
    weights = evidence.surplus.needed.get(PARAMETERS, 0)
    yield Remedy(max(need - weights, weights), dialect.fewer_weights)


def _in_parts(evidence: Evidence) -> Remedy:
    place, saves = evidence.step.place, (evidence.working + evidence.requested) // 2
    where = f"On {place}" if place else "There"
    if place and any(called_name(call) in ("cuda", "to") for call in place.calls()):
        return Remedy(saves, f"{where}, leave the data on the CPU, and move one batch at a time.")
    return Remedy(
        saves,
        f"{where}, check the shapes for a broadcast that you did not mean. If they are right, work "
        "through `torch.split` of the input, and keep only what you need of each part.",
    )


def _smaller_step(evidence: Evidence) -> Iterator[Remedy]:
    step, dialect, surplus = evidence.step, evidence.dialect, evidence.surplus
    working = evidence.working + evidence.requested
    if dialect.batch_size != 1:
        yield Remedy(working // 2, dialect.smaller_batch)
    # The loss takes logits in float32, and needs them all at once.
    is_logits = step.meaning is not None and step.meaning.is_logits
    saved = evidence.working if step.phase == "backward" else surplus.new_graph
    # The graph may be gone by the time that a framework has passed the error on.
    has_graph = step.trains and (saved > working / 4 or dialect.runs_the_loop)
    if has_graph and not is_logits and not step.checkpointing and dialect.checkpointing:
        yield Remedy((saved or working) * 2 // 3, dialect.checkpointing + _MAY_NOT_DO)
    # Autocast leaves some operations in float32, and keeps a half copy of the weights.
    saves = working * 2 // 5 - surplus.needed.get(PARAMETERS, 0) // 2
    is_half = step.autocast or step.half_weights
    if not is_logits and not is_half and saves > working / 10 and dialect.autocast:
        yield Remedy(saves, dialect.autocast + _MAY_NOT_DO)
    if is_logits or dialect.batch_size == 1:
        yield Remedy(working // 2, dialect.shorter_inputs)
