"""Decide whether to offer `%%gpuspill` for a failure, and at which place among the remedies."""

from ...holders import targets
from ...pytorch import spilled
from ...results.fixes import Fix
from ...spilling import support
from ..code.notebook import split_header
from . import batch, messages, plans, request
from .evidence import Evidence
from .findings import Finding, Proposal, Spilling
from .plans import Plan
from .room import Room


def added_to(
    others: list[Plan], evidence: Evidence, room: Room, cause: Finding, unneeded: list[Finding]
) -> list[Plan]:
    """It comes first only if `fix` can carry out none of the others, and none is a simple cure."""
    if not _can_help(evidence, cause):
        return others
    shortfall = _whole_need(evidence, unneeded) - evidence.capacity
    if shortfall > support.ram_to_spill_into():
        return others
    saves = max(int(shortfall), evidence.requested)
    if evidence.wording.unit != "cell":
        advice = Proposal(saves, messages.RUN_WITH_SPILL)
        return [*others, plans.of_proposal(evidence, room, advice)]

    emptying = _emptying(evidence, room, unneeded)
    if emptying is None:
        return others
    proposal = Proposal(saves, messages.SPILL, steps=emptying, spills=True)
    plan = plans.of_proposal(evidence, room, proposal)
    if not plan.can_be_carried_out:
        return others
    has_a_simple_cure = cause.spilling is Spilling.IS_SECOND_BEST or cause.is_a_graph
    if has_a_simple_cure or any(other.can_be_carried_out for other in others):
        return [*others, plan]
    return [plan, *others]


def _can_help(evidence: Evidence, cause: Finding) -> bool:
    if spilled.running or support.why_not():
        return False
    # A mistaken request rules it out even where something else is named as the cause.
    for finding in (cause, *request.out_of_proportion(evidence)):
        if finding.spilling is Spilling.IS_NO_ANSWER:
            return False
    header, _ = split_header(evidence.stack.notebook.running.typed)
    return "%%gpuspill" not in header and "%%gpuwatch" not in header


def _emptying(evidence: Evidence, room: Room, unneeded: list[Finding]) -> Fix | None:
    """Return None if a rerun would collect some items twice. A training loop goes on instead."""
    statements: list[str] = []
    for finding in unneeded:
        statements += finding.emptying.statements
        for command in finding.emptying.commands:
            variable = targets.start_of(str(command.targets[0]))
            if variable not in room.resets.statements and not evidence.trains:
                return None
    return Fix((), tuple(statements))


def _whole_need(evidence: Evidence, unneeded: list[Finding]) -> float:
    """Estimate the need at the cell's peak. The failure shows only how far the cell had got."""
    at_the_failure = sum(evidence.failure.sizes.values()) + evidence.requested
    still_to_grow = sum(max(0, finding.final_bytes - finding.bytes) for finding in unneeded)
    whole_step = evidence.fixed_need + batch.activations_at_the_peak(evidence)
    return max(at_the_failure, whole_step) + still_to_grow
