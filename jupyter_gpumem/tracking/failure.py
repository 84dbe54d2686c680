"""Record an out-of-memory error at the moment when it is raised, before the stack unwinds."""

import contextlib
import gc
import os
import sys
import time
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ..interpreter import frames
from ..interpreter.frame_locals import first_argument
from ..interpreter.objects import is_a
from ..pytorch import allocator, models, tensors
from ..pytorch.oom import Request
from ..results.holders import GRADIENTS, OPTIMIZER_STATE, PARAMETERS

_WATCHED_SECONDS = 30


class Position(NamedTuple):
    """Where one call had got to. Unlike a frame, it keeps no variable alive."""

    code: CodeType
    line: int
    module: str


def position_of(frame: FrameType, line: int | None) -> Position:
    module = frame.f_globals.get("__name__")
    if type(module) is not str:
        module = ""
    return Position(frame.f_code, line or 0, module)


class Failure:
    """One failed allocation."""

    def __init__(
        self, request: Request, sizes: dict[int, int], earlier: set[int], thread: int
    ) -> None:
        # If the allocation failed on autograd's thread, the user's code waits on its own thread.
        innermost = frames.of_other_threads().get(thread) or sys._getframe(1)
        stack = [frame for frame in frames.outwards(innermost) if not frames.is_ours(frame)]
        stack.reverse()
        self.request = request
        self.sizes = sizes  # These are all the blocks on that GPU.
        self.earlier = earlier  # These blocks are from before the span.
        self.positions = [position_of(frame, frame.f_lineno) for frame in stack]
        self.roles = _roles_in_running_models(stack)
        self.after_an_error = hasattr(sys, "last_value")
        self.message = ""
        self.collected = 0  # This many bytes of garbage have gone since.
        self._before_collection = 0
        self._pid = os.getpid()
        self._until = time.monotonic() + _WATCHED_SECONDS

    def note_exception(self, message: str) -> None:
        """Start to count what the collector frees, since printing a traceback can set it off."""
        self.message = message
        gc.callbacks.append(self._on_collection)

    def close(self) -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(self._on_collection)

    def _on_collection(self, phase: str, _: Any) -> None:
        # The error may have been caught, and the cell gone on to train or to fork.
        if time.monotonic() > self._until or os.getpid() != self._pid:
            return
        allocated = allocator.counters_in(allocator.raw_stats(self.request.device)).allocated
        if phase == "stop":
            self.collected += max(0, self._before_collection - allocated)
        self._before_collection = allocated


def _roles_in_running_models(stack: list[FrameType]) -> dict[int, str]:
    """Return the role of each block of the outermost running model, and of running optimizers.

    This cannot wait, because Lightning moves all of them to the CPU as the error passes through.
    """
    reader = tensors.reader()
    running_models = []
    optimizers = []
    for owner in map(first_argument, stack):
        if is_a(owner, reader.module_type):
            running_models.append(owner)
        if is_a(owner, reader.optimizer_type):
            optimizers.append(owner)

    with tensors.undisturbed():
        weights = models.weights(running_models[:1])
        roles = _with_role(PARAMETERS, weights)
        roles |= _with_role(GRADIENTS, map(reader.grad, weights))
        for optimizer in optimizers:
            roles |= _with_role(OPTIMIZER_STATE, models.state_tensors(models.unwrapped(optimizer)))
    return roles


def _with_role(role: str, members: Iterable[Any]) -> dict[int, str]:
    """Map the block of each GPU tensor to this role. A missing gradient is None."""
    reader = tensors.reader()
    roles = {}
    for tensor in members:
        if tensor is None:
            continue
        storage = reader.gpu_storage(tensor)
        if storage is not None:
            roles[reader.address(storage)] = role
    return roles
