"""What a failed training run leaves behind: code to mend it, and a note on what stays."""

from collections.abc import Iterator, Sequence

from ...holders import targets
from ...pytorch import models, tensors
from ..code import reruns
from ..code.flow import ASKS_FOR_GRADIENTS
from ..code.history import History
from ..code.liveness import names_assigned
from ..code.reruns import CellRerun
from . import messages, room
from .evidence import Evidence


def half_made_state(evidence: Evidence) -> Iterator[str]:
    """An optimizer that fails while it makes one weight's state would raise KeyError next time."""
    for call in evidence.stack.calls_of("_init_group"):
        optimizer = evidence.code_for(call.owner)
        if optimizer:
            yield f"{optimizer}.state.popitem();"


def stale_gradients(evidence: Evidence, rerun: CellRerun) -> Iterator[str]:
    """A rerun would add its gradients to those that the failed run has left."""
    step = evidence.step
    may_skip_the_backward_pass = rerun.left_out and not step.outer_loops
    if not evidence.trains or step.library_trains or may_skip_the_backward_pass:
        return
    for optimizer in step.optimizers:
        code = evidence.code_for(optimizer)
        gradients = map(tensors.reader().grad, models.optimized_weights(optimizer))
        if code and evidence.graph.blocks_of(map(id, gradients)) & evidence.new:
            yield f"{code}.zero_grad()"


def notes(evidence: Evidence, history: History, cells: Sequence[CellRerun]) -> Iterator[str]:
    """A rerun repeats the steps that the loop has taken, and the user has to know that."""
    if _may_have_taken_steps(evidence, history) and _model_outlasts(evidence, cells):
        yield messages.TRAINING_STARTS_AGAIN
    logs = reruns.training_logs(history, evidence.stack.namespace, evidence.start_lengths)
    if logs:
        yield messages.logs_stay(logs)


def _may_have_taken_steps(evidence: Evidence, history: History) -> bool:
    step = evidence.step
    if not step.optimizers or not _is_in_a_training_loop(evidence, history):
        return False
    # An optimizer makes its state in its first step.
    if evidence.stack.has("_init_group"):
        return False
    return bool(step.optimizer_state) or not step.optimizer_use.state


def _is_in_a_training_loop(evidence: Evidence, history: History) -> bool:
    """The failure itself may have come in the validation between two epochs."""
    if evidence.step.library_trains:
        return True
    for loop in evidence.step.outer_loops:
        if not ASKS_FOR_GRADIENTS.isdisjoint(evidence.stack.flow.words_behind(loop)):
            return True
    failed = history.failed_statement
    return failed is not None and failed.trains


def _model_outlasts(evidence: Evidence, cells: Sequence[CellRerun]) -> bool:
    """A model that only the failed calls have, or that the rerun makes anew, starts afresh."""
    code = evidence.code_for(evidence.step.main_model)
    if code is None:
        return False
    assigned = names_assigned(*room.statements_of(cells))
    return targets.start_of(code) not in assigned
