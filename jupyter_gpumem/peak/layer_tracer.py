"""Tag each allocation with the `nn.Module` that is running.

It listens as a profiler. Hooks on modules would make `torch.compile` compile them again, and would
show in tracebacks.
"""

import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from ..errors import logging_our_faults
from ..interpreter import frames
from ..interpreter.frame_locals import first_argument
from ..interpreter.objects import is_a
from ..pytorch import runtime, tensors
from . import history, uncompiled
from .layer_names import Layer, LayerNames

_OF_PYTHON = frozenset(("call", "return"))


class _Running(threading.local):
    def __init__(self) -> None:
        self.layers: list[Layer | None] = []  # None for a module that is not a layer of a model
        self.users_tag: str | None = None  # while ours is in its place


class LayerTracer:
    """It follows this thread and those that are started meanwhile, such as DataParallel's."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self.names = LayerNames()
        self.could_not_tag = False
        self._running = _Running()
        self._is_on = False

    @staticmethod
    def obstacle() -> str | None:
        if sys.getprofile() or threading.getprofile():
            return "a profiler is listening to this thread"
        return None

    def start(self) -> None:
        self._learn_variables()
        self._is_on = True
        threading.setprofile(self._on_event)
        sys.setprofile(self._on_event)

    def stop(self) -> bool:
        """False if it had been stopped already."""
        was_on, self._is_on = sys.getprofile() == self._on_event, False
        self._stop_here()
        if threading.getprofile() == self._on_event:
            threading.setprofile(None)
        self._learn_variables()
        self.names.finish()
        return was_on

    def _stop_here(self) -> None:
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        if self._running.layers:
            self._running.layers.clear()
            self._tag()

    def _learn_variables(self) -> None:
        if runtime.loaded():
            with tensors.undisturbed():
                for value in list(self._namespace.values()):
                    self.names.learn(value)

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        """Python calls this for every function, in C too."""
        if not self._is_on:
            self._stop_here()
        elif event in _OF_PYTHON and frame.f_code.co_name == "_call_impl":
            uncompiled.call(self._on_module, frame, event, result)

    def _on_module(self, frame: FrameType, event: str, result: Any) -> None:
        with logging_our_faults():
            if event == "call":
                self._running.layers.append(self._layer_of(frame))
            elif self._running.layers:  # else the call began before the span
                layer = self._running.layers.pop()
                if layer and layer.is_leaf:
                    layer.note_output(result)
            self._tag()

    def _layer_of(self, frame: FrameType) -> Layer | None:
        module = first_argument(frame)
        if not runtime.loaded() or not is_a(module, tensors.reader().module_type):
            return None  # another library's `_call_impl`
        if layer := self.names.of(module):
            return layer
        owners = [] if self._running.layers else list(_owners(frame))
        with tensors.undisturbed():
            for each in (module, *owners):
                self.names.learn(each)
        return self.names.of(module)

    def _tag(self) -> None:
        """The user's own history and their own tag are left as they are."""
        running = self._running
        innermost = next((each for each in reversed(running.layers) if each), None)
        if innermost and history.recorder.is_ours and history.can_tag():
            if running.users_tag is None:
                running.users_tag = history.current_tag()
            history.tag(innermost.tag)
            return
        self.could_not_tag |= bool(innermost and runtime.started())
        if running.users_tag is not None:
            history.tag(running.users_tag)
            running.users_tag = None


def _owners(frame: FrameType) -> Iterator[object]:
    """A model's layers may be called from a method of it, such as Lightning's `training_step`."""
    for each in frames.outwards(frame.f_back):
        if each.f_code.co_varnames[:1] == ("self",):
            yield first_argument(each)
