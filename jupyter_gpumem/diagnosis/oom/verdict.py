"""Say what filled the card, and order the remedies: first the one that makes the cell run."""

from collections.abc import Iterator
from dataclasses import replace

from ...results.diagnoses import Explanation, Remedy
from ...results.fixes import Wording
from ...results.holders import MODEL_ROLES, Holder
from ...units import GIB, MIB, listed, size
from .. import frameworks
from . import clearing, shrinking
from .evidence import Evidence
from .surplus import ACTIVATIONS, INPUTS

_ROLES = {
    "parameters": "weights",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    INPUTS: "tensors from earlier cells",
    ACTIVATIONS: "activations and temporaries",
}
_PHASES = {
    "checkpoint": "Reading the file",
    "loading": "Putting the weights on the card",
    "forward": "The forward pass",
    "backward": "The backward pass",
    "optimizer": "The optimizer's step",
    "other": "The step",
}
_OWN_CONTEXT = GIB  # at most


def explanation(evidence: Evidence, wording: Wording) -> Explanation:
    found, surplus = evidence.from_message, evidence.surplus
    remedies = _in_order(evidence, wording)
    if remedies[0].code is None and wording.unit == "cell":  # a script starts afresh
        text = f"{clearing.before_a_change(evidence, wording)} Then {_lower(remedies[0].text)}"
        remedies[0] = replace(remedies[0], text=text)
    summary, *findings = _findings(evidence)
    remarks = list(_remarks(evidence, wording))
    split = {role: surplus.needed.get(role, 0) for role in MODEL_ROLES}
    split |= {
        "leftovers": surplus.bytes + surplus.needed.get(INPUTS, 0),
        ACTIVATIONS: evidence.working,
    }
    return replace(
        found,
        summary=summary,
        advice=(*remarks, *(each.text for each in remedies)),
        while_loading=evidence.step.phase in ("loading", "checkpoint"),
        split=split,
        remedies=tuple(remedies),
        traceback_holds=evidence.traceback_holds,
        holders=evidence.holders.holders,
        _findings=(*findings, *remarks),
    )


def _findings(evidence: Evidence) -> list[str]:
    """The first is the headline."""
    found, surplus, step = evidence.from_message, evidence.surplus, _the_step(evidence)
    if not surplus.bytes:
        return [found.summary, step]
    unneeded = f"{evidence.sized(surplus.bytes)} on the card was of no use to the step that failed"
    unneeded = f"{unneeded[0].upper()}{unneeded[1:]}: {_the_surplus(evidence)}."
    if _is_enough(evidence, surplus.bytes):
        return [unneeded, step]
    unneeded += " Freeing that is unlikely to be enough."
    if surplus.bytes < evidence.room / 10 or found.cause == "request_exceeds_card":
        return [found.summary, unneeded, step]
    return [unneeded, step] if found.cause == "tensors" else [unneeded, step, found.summary]


def _in_order(evidence: Evidence, wording: Wording) -> list[Remedy]:
    surplus, no_grad = evidence.surplus, list(shrinking.no_grad(evidence))
    making_room = list(clearing.of_earlier_cells(evidence, wording))
    for pile, saves in surplus.piles:
        if not (no_grad and pile.is_graph and pile.is_stale):  # `no_grad` does more for that
            making_room.append(Remedy(saves, f"{pile.change}."))
    making_room.sort(key=lambda each: -each.saves)
    # What a second try of the same cell adds says nothing of why the first one failed.
    useless = surplus.old_traceback if evidence.is_repeat else 0
    saves = sum(each.saves for each in making_room) - useless
    for_the_cause = list(clearing.for_the_cause(evidence, wording))
    card, smaller = list(clearing.freer_card(evidence, wording)), list(shrinking.remedies(evidence))
    if evidence.step.phase == "checkpoint":
        # Where the weights are copied anyway, reading them onto the CPU costs nothing.
        return smaller + making_room if evidence.step.copies_weights else making_room + smaller
    if _is_enough(evidence, saves, useless) and not (no_grad and surplus.new_graph > saves):
        # A loop that has gone round has shown that its step fits. So have weights of a known size.
        is_sure = bool(surplus.piles) or evidence.step.phase not in ("forward", "backward")
        further = [] if is_sure else [_prefixed("If that is not enough", each) for each in smaller]
        first, *rest = making_room
        if first.code is None and any(not pile.is_stale for pile, _ in surplus.piles):
            # Room alone only lets a pile grow for longer.
            rest = [_prefixed("If that is not enough", r) if r.code else r for r in rest]
        return [first, *rest, *no_grad, *further, *card]
    if evidence.from_message.cause == "fragmentation" and not _would_fit_without_gaps(evidence):
        for_the_cause, smaller = smaller[:1] + for_the_cause, smaller[1:]
    elif evidence.from_message.cause != "outside_pytorch":
        card, smaller = smaller[:1] + card, smaller[1:]
    helps = [_prefixed(f"For {size(each.saves)} more", each) for each in making_room if saves]
    return [*no_grad, *for_the_cause, *card, *smaller, *helps]


def _is_enough(evidence: Evidence, saves: int, already_gone: int = 0) -> bool:
    """It must cover the shortfall. Part way through a model, the rest will want more."""
    if saves <= 0 or saves + already_gone < evidence.shortfall:
        return False
    step, spare = evidence.step, saves + already_gone - evidence.shortfall
    is_near_the_peak = step.phase == "backward" or bool(step.meaning and step.meaning.is_logits)
    if is_near_the_peak and spare >= 2 * evidence.requested:
        return True
    return step.phase not in ("forward", "backward") or saves >= evidence.working / 4


def _would_fit_without_gaps(evidence: Evidence) -> bool:
    """In a model, a layer's output is usually followed by another as large."""
    spare = evidence.room - evidence.least_need - evidence.surplus.bytes
    return evidence.step.phase not in ("forward", "backward") or spare >= evidence.requested


def _prefixed(condition: str, remedy: Remedy) -> Remedy:
    return replace(remedy, text=f"{condition}: {_lower(remedy.text)}")


def _lower(sentence: str) -> str:
    return sentence[0].lower() + sentence[1:]


def _the_surplus(evidence: Evidence) -> str:
    surplus = evidence.surplus
    parts = [(amount, pile.what) for pile, amount in surplus.piles]
    parts += [(each.bytes, _idle(each, evidence)) for each in surplus.idle]
    if surplus.gradients:
        parts.append((surplus.gradients[1], f"the gradients of `{surplus.gradients[0]}`"))
    if surplus.old_traceback:
        parts.append((surplus.old_traceback, "the traceback of the error before this one"))
    parts.sort(key=lambda part: -part[0])
    if len(parts) == 1:
        return parts[0][1]
    return listed([f"{size(amount)} in {what}" for amount, what in parts])


def _idle(holder: Holder, evidence: Evidence) -> str:
    name = holder.path if holder.path == "unreachable cycles" else f"`{holder.path}`"
    if holder._root in evidence.surplus.replaced.names:
        name = f"the earlier {name}"
    return name if holder.origin is None else f"{name} from In[{holder.origin}]"


def _the_step(evidence: Evidence) -> str:
    step, needed = evidence.step, evidence.surplus.needed
    where = f", on {step.place} ({step.place.quoted})," if step.place else ""
    if step.cell and step.cell != step.place:
        where += f" called from {step.cell},"
    parts = [
        f"{evidence.sized(n)} of {_ROLES[role]}"
        for role, n in needed.items()
        if n >= max(MIB, evidence.room / 200)
    ]
    had = f" had {listed(parts, len(parts))}, and" if parts else ""
    what = f": the size of {step.meaning}" if step.meaning else ""
    more = " more" if parts else ""
    return f"{_PHASES[step.phase]}{where}{had} asked for {size(evidence.requested)}{more}{what}."


def _remarks(evidence: Evidence, wording: Wording) -> Iterator[str]:
    step, found = evidence.step, evidence.from_message
    need, room = size(evidence.fixed_need), size(evidence.room)
    if "outside_pytorch" in (found.cause, *found.also):
        yield from _outsiders(evidence, wording)
    if evidence.surplus.untraced > evidence.room / 20:
        yield (
            f"{size(evidence.surplus.untraced)} from earlier cells could not be traced in the time "
            f"allowed. Run {wording.mention('why')} first."
        )
    if found.cause == "card_had_room":
        yield from found.advice
    if evidence.surplus.bytes >= evidence.shortfall:
        return
    is_known = step.weights_are_known and evidence.fixed_need > evidence.room
    sizes = f": they take {need} of the {room} there is" if is_known else ""
    if step.phase == "loading":
        yield f"The weights do not fit, so no batch size will help{sizes}."
    elif shrinking.weights_do_not_fit(evidence):
        what = "The weights, gradients and optimizer state"
        if step.optimizer and step.optimizer.temporary:
            what += ", with the temporaries of its step,"
        yield f"{what} do not fit, so no batch size will help{sizes}."


def _outsiders(evidence: Evidence, wording: Wording) -> Iterator[str]:
    named, facts = [], evidence.from_message.facts
    for each in evidence.neighbours:
        name = "orphan" if each.kind == "orphan" else each.notebook or each.name
        named.append(f"{name or 'process'} (pid {each.pid}, {size(each.bytes)})")
    if named:
        yield f"Also on the card: {listed(named)}. See {wording.mention('processes')}."
    own_share = facts.get("process", 0) - facts.get("reserved", 0)
    if own_share > _OWN_CONTEXT:
        suspects = listed(frameworks.imported()) or "a library with its own allocator"
        yield f"{size(own_share)} is in this same process, outside PyTorch: {suspects}."
    elif not named:
        yield f"See who has the rest of the card with {wording.mention('processes')}."
    if own_share > _OWN_CONTEXT or not named:
        yield from frameworks.greedy()[:1]
