"""What is known of an out-of-memory error from the moment at which it was raised."""

import contextlib
import gc
import os
import sys
import time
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
    return Position(frame.f_code, line or 0, module if type(module) is str else "")


class Failure:
    """One failed allocation."""

    def __init__(
        self, request: Request, sizes: dict[int, int], earlier: set[int], thread: int
    ) -> None:
        innermost = frames.of_other_threads().get(thread) or sys._getframe(1)
        stack = [frame for frame in frames.outwards(innermost) if not frames.is_ours(frame)][::-1]
        self.request = request
        self.sizes = sizes  # These are all the blocks on that GPU.
        self.earlier = earlier  # These are from before the span.
        self.positions = [position_of(frame, frame.f_lineno) for frame in stack]
        self.roles = _roles_in_running_models(stack)
        self.after_an_error = hasattr(sys, "last_value")
        self.message = ""
        self.collected = 0  # This many bytes of garbage have gone since.
        self._before, self._pid = 0, os.getpid()
        self._until = time.monotonic() + _WATCHED_SECONDS

    def note_exception(self, message: str) -> None:
        """Printing the traceback can set off a collection, so what those free is counted."""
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
            self.collected += max(0, self._before - allocated)
        self._before = allocated


def _roles_in_running_models(stack: list[FrameType]) -> dict[int, str]:
    """By block. As an error passes through Lightning, it moves all of these to the CPU."""
    reader, roles = tensors.reader(), {}
    owners = [first_argument(frame) for frame in stack]
    optimizers = [owner for owner in owners if is_a(owner, reader.optimizer_type)]
    with tensors.undisturbed():
        weights = models.weights([owner for owner in owners if is_a(owner, reader.module_type)][:1])
        states = [models.state_tensors(models.unwrapped(optimizer)) for optimizer in optimizers]
        members = [(PARAMETERS, weights), (GRADIENTS, list(map(reader.grad, weights)))]
        for role, found in members + [(OPTIMIZER_STATE, state) for state in states]:
            for tensor in found:
                if tensor is not None and (storage := reader.gpu_storage(tensor)) is not None:
                    roles[reader.address(storage)] = role
    return roles
