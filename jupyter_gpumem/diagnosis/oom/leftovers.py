"""Find what was on the GPU although the step did not need it."""

import ast
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from ...holders.roots import Source
from ...interpreter.source import SourceLine, spans
from ...results.fixes import Command, Fix
from ...results.holders import GRADIENTS, PARAMETERS, Holder
from ...units import listed
from ..code import edits, liveness
from ..code.liveness import Liveness
from . import messages, room
from .evidence import Evidence
from .findings import Finding, Proposal
from .stack import Call, local_values

_LOSSLESS_COMMANDS = ("clean", "offload", "detach", "compact")
_CLEAR_THE_ERROR = "import sys, traceback; traceback.clear_frames(sys.exc_info()[2])"
_COLLECT = "import gc; gc.collect()"


class _Leftover(NamedTuple):
    bytes: int
    name: str


class _Variables(NamedTuple):
    """Variables that are in the way, and the bytes that only they hold."""

    names: list[str]
    bytes: int
    has_weights: bool


def from_earlier_cells(evidence: Evidence) -> Iterator[Finding]:
    """All that earlier cells have left makes one finding, since one command frees it."""
    leftovers = []
    fixes = []
    advice = []
    in_the_traceback = evidence.claim(_old_traceback(evidence))
    if in_the_traceback:
        leftovers.append(_Leftover(in_the_traceback, messages.OLD_TRACEBACK))

    stuck = 0  # Only the user can decide to free these bytes.
    for holder in _idle_holders(evidence):
        leftovers.append(_Leftover(holder.bytes, _name_of(evidence, holder)))
        is_replaced = holder._root in evidence.stack.on_a_rerun.replaced
        if is_replaced and not holder.shared_with:
            continue  # The plan for the rerun frees it.
        if holder._fix and _is_lossless(holder._fix):
            fixes.append(holder._fix)
        elif not is_replaced:
            stuck += holder.bytes
            advice.append(_advice_for(evidence, holder))

    for amount, model in _unused_gradients(evidence):
        leftovers.append(_Leftover(amount, messages.gradients_of(model)))
        fixes.append(Fix((), (f"{model}.zero_grad()",)))
    if leftovers:
        yield _finding(evidence, sorted(leftovers, reverse=True), fixes, advice, stuck)


def _finding(
    evidence: Evidence, leftovers: list[_Leftover], fixes: list[Fix], advice: list[str], stuck: int
) -> Finding:
    """The largest of the leftovers is first."""
    total = sum(leftover.bytes for leftover in leftovers)
    proposals = [Proposal(stuck, text) for text in advice]
    freeing = Proposal(
        total - stuck, messages.MAKE_ROOM, steps=room.merged(fixes), steps_suffice=True
    )
    if stuck < total and stuck <= total / 2:
        proposals.insert(0, freeing)
    elif stuck < total:
        proposals.append(freeing)
    names = listed(list(dict.fromkeys(leftover.name for leftover in leftovers)))
    is_plural = len(leftovers) > 1 or "the gradients" in names
    headline = messages.not_needed(names, is_plural, total, evidence.wording)
    is_the_last_error = leftovers[0].name == messages.OLD_TRACEBACK
    return Finding(headline, proposals, total, names, is_the_last_error=is_the_last_error)


def _old_traceback(evidence: Evidence) -> set[int]:
    """The new error has taken the old one's place, so its blocks have gone, or are garbage."""
    if not evidence.failure.after_an_error:
        return set()
    graph = evidence.graph
    frames = []
    if graph.garbage:
        for node in graph.children[id(graph.garbage)]:
            if type(evidence.snapshot.object(node)) is FrameType:
                frames.append(node)
    in_frames = graph.blocks_under(frames) & evidence.garbage()
    return (evidence.gone | in_frames) - evidence.new - evidence.model_blocks.keys()


def _idle_holders(evidence: Evidence) -> Sequence[Holder]:
    """A library may be using what it holds, so only the user's holders and the shell's count."""
    needed = evidence.blocks_under_variables(evidence.stack.on_a_rerun.read)
    needed = needed | evidence.blocks_under(evidence.step.values)
    idle: set[int] = set()
    for share in evidence.search.attribution.shares:
        if share.root.source in (Source.VARIABLE, Source.HIDDEN, Source.GARBAGE):
            blocks = (
                (share.blocks.keys() & evidence.failure.earlier)
                - evidence.new
                - needed
                - evidence.gone
            )
            if evidence.claim(blocks):
                idle |= blocks
    return evidence.search.holders(lambda address, _: address in idle, needed).holders


def _name_of(evidence: Evidence, holder: Holder) -> str:
    if holder._in_traceback:
        return messages.OLD_TRACEBACK
    if holder.path == "unreachable cycles":
        return messages.GARBAGE
    if holder._root.startswith("Out["):
        return messages.displayed_result(holder._root)
    code = holder.path
    if "._" in code:  # A library's private attributes mean nothing to the user.
        code = holder._root
    is_replaced = holder._root in evidence.stack.on_a_rerun.replaced
    return messages.variable(code, is_replaced, holder.origin)


def _is_lossless(fix: Fix) -> bool:
    return not fix.statements and all(verb in _LOSSLESS_COMMANDS for verb, _ in fix.commands)


def _advice_for(evidence: Evidence, holder: Holder) -> str:
    if holder._fix is None or holder._root in evidence.stack.on_a_rerun.mentioned:
        return messages.see_why_for(holder.path, evidence.wording)
    return messages.if_done_with(holder.path, holder._fix, evidence.wording)


def _unused_gradients(evidence: Evidence) -> Iterator[tuple[int, str]]:
    """Yield the bytes of the gradients that inference runs beside, and code for their model."""
    step = evidence.step
    if not step.model_call or step.cell_asks_for_gradients:
        return
    model = evidence.code_for(step.main_model)
    if not model or "grad" in evidence.stack.flow.words:
        return
    gradients = set()
    for address, role in evidence.failure.roles.items():
        if role == GRADIENTS:
            gradients.add(address)
    amount = evidence.claim(gradients - evidence.new)
    if amount:
        yield amount, model


def of_the_handled_error(evidence: Evidence, handled: BaseException | None) -> Iterator[Finding]:
    """Inside `except`, the error keeps all the variables of the calls that it ended."""
    if handled is None:
        return
    ended = {id(frame) for frame, _ in traceback.walk_tb(handled.__traceback__)}
    for call in evidence.stack.calls:
        ended.discard(id(call.frame))
    in_use = evidence.blocks_under(evidence.step.values) | evidence.model_blocks.keys()
    amount = evidence.claim((evidence.graph.blocks_under(ended) - in_use) & evidence.new)
    if not amount:
        return
    proposals = [Proposal(amount, messages.LEAVE_EXCEPT)]
    for place in evidence.stack.places:
        for handler in _handlers_around(place):
            splices = edits.add_before(place.source, handler.body[0], _CLEAR_THE_ERROR)
            proposals.insert(0, Proposal(amount, messages.FREE_THE_FIRST_ATTEMPT, splices))
    headline = messages.retry_in_except(amount)
    yield Finding(headline, proposals, amount, messages.HANDLED_ERROR_LABEL, recurs=True)


def _handlers_around(place: SourceLine) -> Iterator[ast.ExceptHandler]:
    for node in place.source.parents:
        if not isinstance(node, ast.ExceptHandler):
            continue
        if any(spans(statement, place.line) for statement in node.body):
            yield node


def of_this_run(evidence: Evidence) -> Iterator[Finding]:
    """Find the variables that the running code was done with, or was about to assign again."""
    for call in reversed(evidence.step.outer_calls):
        is_a_function = not call.name.startswith("<")
        if call.place and (is_a_function or call.place is evidence.stack.cell):
            yield from _finished_variables(evidence, call, call.place)
    yield from _garbage_of_the_loop(evidence)


def _finished_variables(evidence: Evidence, call: Call, place: SourceLine) -> Iterator[Finding]:
    position = place.body.index(place.statements_in_scope[0])
    unused: set[str] = set()
    if call.name == "<module>":
        rest = evidence.stack.liveness(place.body[position:], place.line)
        finished = place.body[: place.body.index(place.statements[0])]
        unused = liveness.names_assigned(*finished) - rest.mentioned - rest.replaced.keys()
    else:
        rest = liveness.of_statements(place.body[position:], place.line)
    replaced = _about_to_be_replaced(place, rest)
    kept = _blocks_of_other_variables(evidence, call, replaced | unused)

    old_values = _claim_variables(evidence, call, replaced, kept)
    if old_values.bytes:
        yield _old_values(place, old_values)
    finished_with = _claim_variables(evidence, call, unused, kept)
    if finished_with.bytes:
        yield _no_longer_used(evidence, place, finished_with)


def _about_to_be_replaced(place: SourceLine, rest: Liveness) -> set[str]:
    lines = {}
    for name, line in rest.replaced.items():
        if line >= place.line:
            lines[name] = line
    for line in range(place.line, max(lines.values(), default=0) + 1):
        for node in SourceLine(place.source, line).nodes:
            if isinstance(node, ast.Break | ast.Continue):
                return set()  # The loop could end with the variable still empty.
    return set(lines)


def _blocks_of_other_variables(evidence: Evidence, call: Call, names: set[str]) -> set[int]:
    values = local_values([other for other in evidence.stack.calls if other is not call])
    for name, value in list(call.variables.items()):
        if name not in names:
            values.append(value)
    return evidence.blocks_under(values)


def _claim_variables(evidence: Evidence, call: Call, names: set[str], kept: set[int]) -> _Variables:
    large = []
    blocks: set[int] = set()
    for name in sorted(names):
        own = (evidence.blocks_under([call.variables.get(name)]) & evidence.new) - kept
        if evidence.size(own) >= evidence.least_to_report:
            large.append(name)
            blocks |= own
    has_weights = PARAMETERS in map(evidence.role_of, blocks)
    return _Variables(large, evidence.claim(blocks), has_weights)


def _old_values(place: SourceLine, variables: _Variables) -> Finding:
    names, amount, has_weights = variables
    code = " = ".join([*names, "None"])
    if has_weights:  # Optimizers and trainers are in reference cycles.
        code += f"; {_COLLECT}"
    splices = edits.add_before(place.source, place.statement, code)
    proposal = Proposal(amount, messages.FREE_OLD_VALUES, splices)
    if not splices:
        proposal = Proposal(amount, messages.run_before(code, place))
    label = messages.old_value_label(names)
    return Finding(messages.old_value(names, amount), [proposal], amount, label, recurs=True)


def _no_longer_used(evidence: Evidence, place: SourceLine, variables: _Variables) -> Finding:
    names, amount, _ = variables
    code = evidence.wording.code(Fix((Command("offload", tuple(names)),)))
    splices = edits.add_before(place.source, place.statements[0], code)
    proposal = Proposal(amount, messages.move_or_delete(names), splices)
    headline = messages.unused(names, amount, evidence.wording)
    return Finding(headline, [proposal], amount, messages.unused_label(names), recurs=True)


def _garbage_of_the_loop(evidence: Evidence) -> Iterator[Finding]:
    in_loops = [place for place in evidence.stack.places if place.loops]
    if not in_loops or not evidence.stack.has_frames:
        return
    blocks = evidence.garbage()
    # Blocks that have gone count too, up to the bytes that the collector has freed since.
    collected = evidence.failure.collected
    for address in sorted(evidence.gone, key=lambda address: -evidence.size([address])):
        if evidence.size([address]) <= collected:
            blocks.add(address)
            collected -= evidence.size([address])
    amount = evidence.claim(blocks & evidence.new)
    if not amount:
        return
    place = in_loops[0]
    splices = edits.add_before(place.source, place.loops[0].body[0], _COLLECT)
    proposal = Proposal(amount, messages.COLLECT_IN_THE_LOOP, splices)
    headline = messages.loop_garbage(amount)
    yield Finding(headline, [proposal], amount, messages.LOOP_GARBAGE_LABEL, recurs=True)
