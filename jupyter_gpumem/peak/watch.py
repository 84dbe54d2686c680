"""The recorders of a watched span: the peak record, and the tracers of `--lines` and `--layers`."""

import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from ..errors import logging_our_faults
from ..interpreter import frames
from ..interpreter.frame_locals import first_argument
from ..interpreter.objects import is_a, own_attributes
from ..pytorch import allocator, runtime, tensors
from ..pytorch.allocator import Counters
from ..pytorch.peaks import PeakRecorder
from ..pytorch.stacks import Frame
from . import history, messages
from .layers import Layer, Layers
from .ownership import OwnershipLog
from .record import PeakRecord
from .roles import HeapRoles

_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")

_CALL_AND_RETURN = frozenset(("call", "return"))
# The layer tracer listens for the functions with these names.
_RUNS_A_MODULE = "_call_impl"
_MOVES_A_MODULE = "_apply"
_RUNS_A_BACKWARD_PASS = "_engine_run_backward"
_STEPS_AN_OPTIMIZER = "step"
_TRACED = frozenset((_RUNS_A_MODULE, _MOVES_A_MODULE, _RUNS_A_BACKWARD_PASS, _STEPS_AN_OPTIMIZER))


class Watch:
    """Starts and stops the recorders of one span."""

    def __init__(self) -> None:
        self.record = PeakRecord()
        self.lines: LineTracer | None = None
        self.layers: LayerTracer | None = None
        self.notes: list[str] = []
        # These describe the blocks from before the span, by their addresses.
        self.roles_before = HeapRoles()
        self.cells_before: dict[int, int | None] = {}

    def start(self, namespace: dict[str, Any], lines: bool, layers: bool) -> None:
        """`namespace` has the globals of the watched code."""
        # If PyTorch has not been imported yet, the session starts the record at the import.
        if runtime.loaded():
            self.record.start()
        if layers:
            self._trace_layers(namespace)
        if lines:
            self._trace_lines(namespace)

    def stop(self, wants_a_report: bool) -> None:
        try:
            if self.lines and not self.lines.stop():
                self.notes.append(messages.tracing_ended_early("Lines"))
            if self.layers and not self.layers.stop():
                self.notes.append(messages.tracing_ended_early("Layers"))
        finally:
            self.record.finish(wants_a_report)

    def _trace_layers(self, namespace: dict[str, Any]) -> None:
        if sys.getprofile() or threading.getprofile():
            self.notes.append(messages.ANOTHER_PROFILER)
            return
        log = OwnershipLog(self.roles_before.optimizer_state)
        self.record.ownership_log = log
        self.layers = LayerTracer(namespace, log)
        self.layers.start()

    def _trace_lines(self, namespace: dict[str, Any]) -> None:
        if sys.gettrace():
            self.notes.append(messages.ANOTHER_TRACER)
        elif allocator.devices() and not allocator.can_sample():
            self.notes.append(messages.NO_LINES_WITH_THIS_ALLOCATOR)
        else:
            self.lines = LineTracer(namespace)
            self.lines.start()


def _call_uncompiled(function: Callable[..., None], *arguments: object) -> None:
    """Keep `torch.compile` from compiling a tracer as a part of the function that it traces."""
    switch = getattr(sys.modules.get("torch._C._dynamo.eval_frame"), "set_eval_frame", None)
    if switch is None:
        return function(*arguments)
    compiler = switch(None)
    try:
        return function(*arguments)
    finally:
        switch(compiler)


@dataclass(slots=True)
class LineTotals:
    """The figures of one line, over all its runs and all GPUs."""

    hits: int = 0
    allocated: int = 0
    net: int = 0
    peak: int = 0  # This is the most that one run rose above the level at its start.


@dataclass(slots=True)
class _Call:
    """A running call of one of the user's functions."""

    line: Frame | None
    net: int = 0  # This is the change in memory since the call reached that line.


class LineTracer:
    """Charges allocations to the user's lines, by reading the counters between lines.

    It traces the code that has the given globals. Other code's work counts for the calling line.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.totals: dict[Frame, LineTotals] = {}
        self._namespace = namespace
        self._calls: list[_Call] = []
        self._laps = PeakRecorder()
        self._last_counters = allocator.total(self._laps.before)

    def start(self) -> None:
        sys.settrace(self._on_call)

    def follow(self, frame: FrameType) -> None:
        """Trace a call that is already running."""
        self._calls.append(_Call(None))
        frame.f_trace = self._on_event

    def stop(self) -> bool:
        """Return False if something else has already ended the tracing."""
        was_on = sys.gettrace() == self._on_call
        if was_on:
            sys.settrace(None)
        for frame in frames.outwards(sys._getframe()):
            if frame.f_trace == self._on_event:
                frame.f_trace = None
        return was_on

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        if frame.f_globals is not self._namespace or frame.f_code.co_name in _COMPREHENSIONS:
            return None
        return self._on_event(frame, event, None)

    def _on_event(self, frame: FrameType, event: str, argument: object) -> Any:
        _call_uncompiled(self._handle, frame, event)
        return self._on_event

    def _handle(self, frame: FrameType, event: str) -> None:
        self._charge_the_current_line()
        if event == "call":
            call = _Call(None)
            if frame.f_lasti > 0:  # A generator or a coroutine resumes in the middle of a line.
                call.line = _line_of(frame)
            self._calls.append(call)
        elif event == "line" and self._calls:
            line = _line_of(frame)
            if line != self._calls[-1].line:
                self._calls[-1] = _Call(line)
            self._totals_of(line).hits += 1
        elif event == "return" and self._calls:
            self._calls.pop()

    def _totals_of(self, line: Frame) -> LineTotals:
        totals = self.totals.get(line)
        if totals is None:
            totals = self.totals[line] = LineTotals()
        return totals

    def _charge_the_current_line(self) -> None:
        before = self._last_counters
        now = Counters()
        if allocator.can_sample():
            now = allocator.total(self._laps.lap())
        self._last_counters = now
        if now.turnover == before.turnover and now.allocated == before.allocated:
            return
        if not self._calls:
            return
        call = self._calls[-1]
        if call.line is None:
            return
        allocated = max(0, now.turnover - before.turnover)
        rise = min(allocated, now.peak - before.allocated)
        change = now.allocated - before.allocated
        totals = self._totals_of(call.line)
        totals.peak = max(totals.peak, call.net + rise)
        totals.allocated += allocated
        totals.net += change
        call.net += change


def _line_of(frame: FrameType) -> Frame:
    return Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # Each running module has its layer, or None if it is in no model, and its starting time.
        self.calls: list[tuple[Layer | None, float]] = []
        self.users_tag: str | None = None  # The user's tag is kept here while ours replaces it.

    def innermost_layer(self) -> Layer | None:
        for layer, _ in reversed(self.calls):
            if layer is not None:
                return layer
        return None


class LayerTracer:
    """Tags each allocation with the layer that is running, and logs the tensors that layers own.

    The tracer is a profiler, because hooks on modules would show in tracebacks and would make
    `torch.compile` compile them again. It also follows new threads, such as DataParallel's.
    """

    def __init__(self, namespace: dict[str, Any], log: OwnershipLog) -> None:
        self.layers = Layers()
        self.could_not_tag = False
        self._namespace = namespace
        self._log = log
        self._thread = _ThreadState()
        self._is_on = False

    def start(self) -> None:
        self._add_models_in_variables()
        self._is_on = True
        threading.setprofile(self._on_event)
        sys.setprofile(self._on_event)

    def stop(self) -> bool:
        """Return False if something else has already ended the tracing."""
        was_on = sys.getprofile() == self._on_event
        self._is_on = False
        self._stop_in_this_thread()
        if threading.getprofile() == self._on_event:
            threading.setprofile(None)
        self._add_models_in_variables()
        if self.layers.all:
            with tensors.undisturbed():
                for layer in list(self.layers.all):
                    self._log.note_weights(layer)
        return was_on

    def _stop_in_this_thread(self) -> None:
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        if self._thread.calls:
            self._thread.calls.clear()
            self._update_the_tag()

    def _add_models_in_variables(self) -> None:
        if runtime.loaded():
            self._add_models(list(self._namespace.values()))

    def _add_models(self, candidates: list[object]) -> None:
        with tensors.undisturbed():
            for candidate in candidates:
                for layer in self.layers.add_model(candidate):
                    self._log.note_weights(layer)

    def _on_event(self, frame: FrameType, event: str, result: Any) -> None:
        """Python calls this for every function, C functions too, so it must be quick."""
        if not self._is_on:
            self._stop_in_this_thread()
        elif event in _CALL_AND_RETURN and frame.f_code.co_name in _TRACED:
            _call_uncompiled(self._handle, frame, event, result)

    def _handle(self, frame: FrameType, event: str, result: Any) -> None:
        function = frame.f_code.co_name
        with logging_our_faults():
            if function == _RUNS_A_MODULE and event == "call":
                self._enter_module(frame)
            elif function == _RUNS_A_MODULE:
                self._leave_module(result)
            elif event == "return" and self.layers.all:
                with tensors.undisturbed():
                    self._log_what_has_changed(function, first_argument(frame))

    def _enter_module(self, frame: FrameType) -> None:
        self._thread.calls.append((self._running_layer(frame), time.time()))
        self._update_the_tag()

    def _leave_module(self, result: Any) -> None:
        if not self._thread.calls:  # The call began before the span.
            return
        layer, called_at = self._thread.calls.pop()
        self._update_the_tag()
        if layer and not layer.has_children:
            self._log.note_output(layer, result, called_at)

    def _log_what_has_changed(self, function: str, receiver: object) -> None:
        """`function` has just returned, and `receiver` is its `self`."""
        if function == _RUNS_A_BACKWARD_PASS:
            self._log.note_all_gradients()
        elif function == _STEPS_AN_OPTIMIZER:
            self._log.note_optimizer_state(own_attributes(receiver).get("state"))
        elif is_a(receiver, tensors.reader().module_type):
            moved_layer = self.layers.find(receiver)
            if moved_layer:
                self._log.note_weights(moved_layer)

    def _running_layer(self, frame: FrameType) -> Layer | None:
        module = first_argument(frame)
        if not runtime.loaded() or not is_a(module, tensors.reader().module_type):
            return None  # Other libraries have a `_call_impl` too.
        layer = self.layers.find(module)
        if layer:
            return layer
        candidates = [module]
        if not self._thread.calls:
            # A method such as Lightning's `training_step` calls layers without calling the model.
            for caller in frames.outwards(frame.f_back):
                if caller.f_code.co_varnames[:1] == ("self",):
                    candidates.append(first_argument(caller))
        self._add_models(candidates)
        return self.layers.find(module)

    def _update_the_tag(self) -> None:
        """Nothing is tagged in the user's own history. Outside layers, their tag is put back."""
        thread = self._thread
        layer = thread.innermost_layer()
        if layer and history.recorder.is_ours and history.can_tag():
            if thread.users_tag is None:
                thread.users_tag = history.current_tag()
            history.set_tag(layer.tag)
            return
        if layer and runtime.started():
            self.could_not_tag = True
        if thread.users_tag is not None:
            history.set_tag(thread.users_tag)
            thread.users_tag = None
