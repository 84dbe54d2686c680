"""Find a batch that fits, and put its size where the user typed the old one."""

import math
import sys
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..interpreter.frame_locals import local_variables
from ..pytorch import models, tensors
from .code import edits
from .code.edits import Splice
from .diagnoser import Diagnoser, causes_of
from .oom.findings import Batch

if TYPE_CHECKING:
    from .batch_trials import Replay

_USABLE = 0.9  # A real loop also keeps its last round's outputs, which a trial does not.


class Resizing:
    """It takes the failed call from the traceback, so it must be made before that is dropped."""

    def __init__(self, batch: Batch, diagnoser: Diagnoser, is_only_a_check: bool) -> None:
        self._batch, self._is_only_a_check = batch, is_only_a_check
        self._replay = _replay_of(batch, diagnoser)

    def measure(self, namespace: dict[str, Any]) -> tuple[list[Splice], list[str]]:
        """The change, and what to tell the user."""
        batch = self._batch
        replay, self._replay = self._replay, None
        largest = replay.largest(namespace) if replay else None
        if self._is_only_a_check and largest in (None, batch.length):
            return [], [f"The batch of {batch.length:,} fits now."] if largest else []
        if largest == batch.length:  # The real step must need more than this one call does.
            largest = None
        if largest == 0:
            return [], ["Not even a batch of 1 fits. Use smaller inputs, or a smaller model."]
        numbers = batch.typed.numbers if batch.typed else []
        typed = numbers[0].value if numbers else batch.length
        most = max(1, (largest or batch.estimate) * min(typed, batch.length) // batch.length)
        chosen = 2 ** int(math.log2(max(1, most * _USABLE if largest else most)))
        notes = [
            f"The largest batch that fits is {most:,}. With {chosen:,}, there is room to spare."
        ]
        if chosen == most:
            notes = ["Only a batch of 1 fits."]
        if largest is None:
            notes = [f"The step could not be measured, so {chosen:,} is an estimate."]
        if batch.trains:
            factor = math.ceil(typed / chosen)
            how = f"accumulate gradients over {factor} batches"
            if batch.accumulation:
                how = f"make `{batch.accumulation}` {factor} times what it is"
            notes.append(f"To keep the effective batch of {typed:,}, {how}.")
        if batch.obstacle:
            return [], [*notes, batch.obstacle]
        return [s for n in numbers for s in edits.replace(n.source, n.node, str(chosen))], notes


def _replay_of(batch: Batch, diagnoser: Diagnoser) -> "Replay | None":
    """None if the traceback has gone, or has no call of a model."""
    from .batch_trials import Replay  # It imports PyTorch.

    error = getattr(sys, "last_value", None)
    for variables in _module_calls(error) if error and diagnoser.is_about(error) else ():
        with tensors.undisturbed():
            has_weights = bool(models.weights([variables["self"]]))
        if has_weights:
            arguments = variables["args"], variables["kwargs"]
            return Replay.of(variables["self"], arguments, batch, diagnoser.device)
    return None


def _module_calls(error: BaseException) -> Iterator[dict[str, Any]]:
    for cause in causes_of(error):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            variables = local_variables(frame) if frame.f_code.co_name == "_call_impl" else {}
            if {"self", "args", "kwargs"} <= variables.keys():
                yield variables
