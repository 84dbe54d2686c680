"""Estimate the largest batch that would need no spilling.

At each moment of shortage, the memory in use is a fixed part and a part that follows the batch. The
batch has to be small enough for the worst of those moments.
"""

import itertools
import math
import sys
from collections import Counter
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from ..interpreter import frames
from ..interpreter.frame_locals import local_variables
from ..units import MIB
from .ledger import Entry, Ledger
from .memory import Memory

# The stack is read only for a result this large, whose kernel takes longer than the reading.
_WORTH_A_LOOK = MIB
# The allocator cannot fill the room to the last byte, and a peak may fall between two shortages.
_USABLE = 0.85
_MUCH_COLLECTED = 1 / 8
_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__


@dataclass(eq=False)
class _Batch:
    """The input of one call of a model."""

    number: int  # This many calls came before it.
    size: int
    weight_shapes: set[tuple[int, ...]] = field(default_factory=set)

    def sets_the_size_of(self, tensor: Any) -> bool:
        """A weight's gradient may have such a shape by chance. It counts as fixed."""
        shape = tuple(tensor.shape)
        if not shape or shape in self.weight_shapes or shape[::-1] in self.weight_shapes:
            return False
        return shape[0] % self.size == 0 or self.size in shape[:2]


class BatchEstimate:
    """Only what the latest call of a model has led to counts as following the batch.

    Results that were collected from earlier calls follow the size of the data set instead.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._latest: _Batch | None = None
        self._numbers = itertools.count()
        self._largest = math.inf

    @property
    def size_that_fits(self) -> int | None:
        if 1 <= self._largest < math.inf:
            return int(self._largest)
        return None

    def note_results(self, inputs: list[Entry], outputs: list[Entry], result: Any) -> None:
        if outputs[0].size < _WORTH_A_LOOK or outputs[0].last_operation is not None:
            return
        results = result if isinstance(result, tuple) else (result,)
        large = list(filter(_is_a_large_tensor, results))
        call = _outermost_model_call()
        if call is not None and not frames.seen_before(call):
            self._latest = _batch_of(call, next(self._numbers))
        batch = self._latest
        if batch is None:
            return
        if call is None and all(entry.batch is not batch for entry in inputs):
            return
        for entry in self._ledger.entries_of(filter(batch.sets_the_size_of, large)):
            entry.batch = batch

    def note_shortage(self, memory: Memory, request: int) -> None:
        """The request is taken to follow the batch if anything does."""
        batch = self._latest
        in_use = memory.in_use()
        excess = in_use + request - _USABLE * memory.room
        if excess <= 0:
            return
        by_age = self._bytes_by_age()
        following = by_age[0]
        # The last step's outputs often linger. What is older has been collected.
        collected = by_age.total() - by_age[0] - by_age[1]
        if batch is None or following == 0 or collected > _MUCH_COLLECTED * memory.room:
            self._largest = 0
            return
        self._largest = min(self._largest, batch.size * (1 - excess / (following + request)))

    def _bytes_by_age(self) -> Counter[int]:
        """The key is how many calls of a model have begun since the call that made them."""
        by_age: Counter[int] = Counter()
        for entry in self._ledger.entries():
            if self._latest and isinstance(entry.batch, _Batch):
                by_age[self._latest.number - entry.batch.number] += entry.size
        return by_age


def _is_a_large_tensor(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return False
    return value.numel() * value.element_size() >= _WORTH_A_LOOK


def _outermost_model_call() -> FrameType | None:
    """Checkpointing calls layers again during the backward pass. Those are no new batch."""
    if torch._C._current_graph_task_id() != -1:
        return None
    outermost = None
    for frame in frames.outwards(sys._getframe(1)):
        if frame.f_code is _MODULE_CALL:
            outermost = frame
    return outermost


def _batch_of(call: FrameType, number: int) -> _Batch | None:
    """The batch is the first dimension of the call's first tensor."""
    variables: dict[str, Any] = local_variables(call)
    model = variables["self"]
    weight_shapes = {tuple(weight.shape) for weight in torch.nn.Module.parameters(model)}
    arguments = torch.utils._pytree.tree_leaves((variables["args"], variables["kwargs"]))
    for value in arguments:
        if isinstance(value, torch.Tensor) and not value.is_nested and value.dim() > 0:
            return _Batch(number, len(value), weight_shapes) if len(value) else None
    return None
