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
from ..pytorch import history, runtime, tensors
from .layer_names import Layer, LayerNames

_OF_PYTHON = frozenset(("call", "return"))


class _Running(threading.local):
    def __init__(self) -> None:
        self.layers: list[Layer | None] = []  # None for a module that is not a layer of a model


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

    def stop(self) -> None:
        if not self._is_on:
            return
        self._is_on = False
        self._stop_here()
        if threading.getprofile() == self._on_event:
            threading.setprofile(None)
        self._learn_variables()
        self.names.finish()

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
            compile_frames = runtime.loaded()._C._dynamo.eval_frame.set_eval_frame
            compiler = compile_frames(None)  # or `torch.compile` would take our code for theirs
            try:
                with logging_our_faults():
                    self._enter(frame) if event == "call" else self._leave(result)
            finally:
                compile_frames(compiler)

    def _enter(self, frame: FrameType) -> None:
        module = first_argument(frame)
        if not is_a(module, tensors.reader().module_type):  # another library's `_call_impl`
            self._running.layers.append(None)
            return
        layer = self.names.of(module)
        if layer is None:
            with tensors.undisturbed():
                for each in (module, *_owners(frame)) if not self._running.layers else (module,):
                    self.names.learn(each)
            layer = self.names.of(module)
        self._running.layers.append(layer)
        self._tag()

    def _leave(self, result: Any) -> None:
        if not self._running.layers:  # the call began before the span
            return
        layer = self._running.layers.pop()
        if layer and layer.is_leaf:
            layer.note_output(result)
        self._tag()

    def _tag(self) -> None:
        """The user's own history is left as it is."""
        if not runtime.started():
            return
        if not (history.recorder.is_ours and history.can_tag()):
            self.could_not_tag = True
            return
        innermost = next((each for each in reversed(self._running.layers) if each), None)
        history.tag(innermost.tag if innermost else "")


def _owners(frame: FrameType) -> Iterator[object]:
    """A model's layers may be called from a method of it, such as Lightning's `training_step`."""
    for each in frames.outwards(frame.f_back):
        if each.f_code.co_varnames[:1] == ("self",):
            yield first_argument(each)
