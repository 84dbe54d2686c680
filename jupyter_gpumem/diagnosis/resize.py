"""Find a batch that fits, and put its size where the user typed the old one."""

import math
import sys
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..interpreter.frame_locals import local_variables
from ..pytorch import models, tensors
from . import messages
from .code.edits import Splice
from .diagnoser import Diagnoser, causes_of
from .oom.findings import Batch

if TYPE_CHECKING:
    from .batch_trials import Replay

_USABLE = 0.9  # A real loop also keeps its last iteration's outputs, which a trial does not.


class Resizing:
    """It takes the failed call from the traceback, so it must be made before that is dropped."""

    def __init__(self, batch: Batch, diagnoser: Diagnoser, is_only_a_check: bool) -> None:
        self._batch = batch
        self._is_only_a_check = is_only_a_check
        self._replay = _replay_of(batch, diagnoser)

    def measure(self, namespace: dict[str, Any]) -> tuple[list[Splice], list[str]]:
        """Return the change of the size, if it can be made, and what to tell the user."""
        batch = self._batch
        largest = None
        if self._replay:
            largest = self._replay.largest(namespace)
            self._replay = None  # It holds the model, which the next steps may free.
        if self._is_only_a_check and largest is None:
            return [], []
        if self._is_only_a_check and largest == batch.length:
            return [], [messages.fits_now(batch.length)]
        if largest == 0:
            return [], [messages.NO_BATCH_FITS]
        if largest == batch.length:  # The real step must need more than this one call does.
            largest = None

        size, notes = _choose_a_size(batch, largest)
        if batch.obstacle:
            return [], [*notes, batch.obstacle]
        if batch.typed is None:
            return [], notes
        return batch.typed.changed_to(size), notes


def _choose_a_size(batch: Batch, largest: int | None) -> tuple[int, list[str]]:
    """Choose a power of two. `largest` is None if it could not be measured."""
    old_size = batch.length
    if batch.typed:
        old_size = batch.typed.numbers[0].value
    # The model may get several views of each sample, and so a multiple of the typed size.
    most = max(1, (largest or batch.estimate) * min(old_size, batch.length) // batch.length)
    if largest is None:
        size = _power_of_two_up_to(most)
        notes = [messages.estimated_batch(size)]
    elif most == 1:
        size = 1
        notes = [messages.ONLY_ONE_FITS]
    else:
        size = _power_of_two_up_to(most * _USABLE)
        notes = [messages.largest_batch(most, size)]
    if batch.trains:
        factor = math.ceil(old_size / size)
        notes.append(messages.keep_the_effective_batch(old_size, factor, batch.accumulation))
    return size, notes


def _power_of_two_up_to(limit: float) -> int:
    return 1 << int(math.log2(limit))


def _replay_of(batch: Batch, diagnoser: Diagnoser) -> "Replay | None":
    """Return None if the traceback has gone, or has no call of a model."""
    from .batch_trials import Replay  # That module imports PyTorch.

    error = getattr(sys, "last_value", None)
    if not error or not diagnoser.is_about(error):
        return None
    for variables in _module_calls(error):
        with tensors.undisturbed():
            has_weights = bool(models.weights([variables["self"]]))
        if has_weights:
            arguments = variables["args"], variables["kwargs"]
            return Replay.of(variables["self"], arguments, batch, diagnoser.device)
    return None


def _module_calls(error: BaseException) -> Iterator[dict[str, Any]]:
    """Yield the local variables of each call of an `nn.Module`, from the outermost."""
    for cause in causes_of(error):
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if frame.f_code.co_name != "_call_impl":
                continue
            variables = local_variables(frame)
            if {"self", "args", "kwargs"} <= variables.keys():
                yield variables
