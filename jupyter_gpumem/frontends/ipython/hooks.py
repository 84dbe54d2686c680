"""Make each cell a span. A subshell's cells run on a thread of their own."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from ...errors import logging_our_faults
from ...interpreter import frames
from ...interpreter.frame_locals import local_variables
from ...session.frontend import Detail
from ...tracking.span import Span
from . import command_output, watch
from .frontend import ShellFrontend
from .wake_hook import WakeHook


class Hooks:
    """A cell that runs inside another, as under `%%capture`, is a part of the outer one."""

    def __init__(self, frontend: ShellFrontend) -> None:
        self._frontend, self._session, self._shell = frontend, frontend.session, frontend.shell
        self._last_error = _last_error_id()  # as the latest cell began
        self.waking = WakeHook(frontend, self.own_span, self._begin_again)
        self._events: dict[str, Callable[..., None]] = {
            "pre_execute": self._before_any_execution,
            "post_execute": frontend.idle.end,
            "pre_run_cell": self._before_cell,
            "post_run_cell": self._after_cell,
        }

    def install(self) -> None:
        for event, hook in self._events.items():
            self._shell.events.register(event, hook)
        self._shell.input_transformers_cleanup.append(self._strip_gpuwatch)
        with logging_our_faults():
            if _is_inside_cell() and (result := _running_result()):  # the rest of it counts too
                self._frontend.idle.begin(by_the_user=True)
                if self._is_a_cell(result.info):
                    self._begin(result.info)

    def remove(self) -> None:
        for event, hook in self._events.items():
            self._shell.events.unregister(event, hook)
        with contextlib.suppress(ValueError):
            self._shell.input_transformers_cleanup.remove(self._strip_gpuwatch)
        self.waking.remove()

    def own_span(self) -> Span | None:
        """This thread's cell."""
        return next((span for span in self._session.own_spans() if span.subject == "cell"), None)

    def watch(self, options: watch.Options) -> None:
        if span := self.own_span():
            span.prints_json |= options.json
            self._session.watch(span, Detail(options.lines, options.layers))

    def _before_any_execution(self) -> None:
        """A cell, a front end's hidden request, or a message to a widget."""
        with logging_our_faults():
            result = _running_result()
            comm = None if result else _comm_of_a_widget_event()
            by_the_user = comm is not None or _count_of(result) is not None
            self._frontend.idle.begin(by_the_user)
            if by_the_user or (result and not result.info.silent):
                self._frontend.panel.has_run_since_the_keep = True
            self._session.origins.catch_up()  # what a silent one allocates is not the last cell's
            if comm is not None and comm.comm_id not in self._frontend.panel.own_buttons:
                self.waking.before_widget_event(comm)

    def _before_cell(self, info: Any) -> None:
        with logging_our_faults():
            if not _is_inside_cell() and self._is_a_cell(info):
                self.waking.before_cell(info.raw_cell)
                self._begin(info)
            self._watch_if_asked(info.raw_cell)

    def _watch_if_asked(self, source: str) -> None:
        if options := watch.options_of(source):
            self.watch(options)

    def _begin_again(self) -> None:
        """What has come back for a cell is no part of that cell's figures."""
        if not _is_inside_cell() and (result := _running_result()):
            self._begin(result.info)
            self._watch_if_asked(result.info.raw_cell)

    def _is_a_cell(self, info: Any) -> bool:
        """VS Code's hidden executions are not silent, and differ only in leaving no history."""
        is_hidden = hasattr(self._shell, "kernel") and not info.store_history
        return not is_hidden or watch.options_of(info.raw_cell) is not None

    def _begin(self, info: Any) -> None:
        if unfinished := self.own_span():
            self._session.abandon(unfinished)
        self._last_error = _last_error_id()
        cell_id = getattr(info, "cell_id", None)
        span = self._session.begin(info.raw_cell, _count_of(_running_result()), cell_id)
        command_output.listen(span)
        if self._frontend.panel.widget:
            self._frontend.panel.widget.before_cell()

    def _after_cell(self, result: Any) -> None:
        # An interrupt that lands here was meant for the cell, which is already over.
        with contextlib.suppress(KeyboardInterrupt), logging_our_faults():
            if _is_inside_cell() or not (span := self.own_span()):
                return
            self._frontend.idle.end_all()
            span.count = _count_of(result)
            error = result.error_in_exec if result else None
            if error is None and _last_error_id() != self._last_error:
                error = getattr(sys, "last_value", None)  # `%run` and `%%capture` only show it
            if type(error).__name__ == "UsageError":  # it may quote an error that was pasted
                error = None
            cell = self._session.end(span, bool(result and result.success), error)
            self._frontend.panel.state.note_cell(cell)
            if self._frontend.panel.widget:
                self._frontend.panel.widget.after_cell(
                    bool(cell.devices or cell.warnings or not cell.ok)
                )

    def _strip_gpuwatch(self, lines: list[str]) -> list[str]:
        options = watch.options_of(lines[0]) if lines else None
        if options is None:
            return lines
        if _is_inside_cell():  # a magic such as `%%time` is about to run this, with no hook
            self.watch(options)
        body = lines[1:] or ["\n"]
        for transform in self._shell.input_transformers_cleanup:  # the body may be indented
            body = transform(body)
        return body


def _last_error_id() -> tuple[int, int]:
    """A reference would keep the error's frames, and an exception can have no weak one."""
    return id(getattr(sys, "last_value", None)), id(getattr(sys, "last_traceback", None))


def _is_inside_cell() -> bool:
    for frame in frames.outwards(sys._getframe(1)):
        if frame.f_code.co_name == "run_code" and frame.f_code.co_filename.endswith("shell.py"):
            return True
    return False


def _running_result() -> Any:
    """The ExecutionResult of this thread's cell. The shell keeps one only, for all its threads."""
    for frame in frames.outwards(sys._getframe(1)):
        # A kernel may wrap this method in one of the same name, which has no such variable.
        if frame.f_code.co_name == "run_cell_async" and "result" in frame.f_code.co_cellvars:
            return local_variables(frame).get("result")
    return None


def _comm_of_a_widget_event() -> Any:
    """A click or a new value is an event. A reloaded page's request for the state is none."""
    for frame in frames.outwards(sys._getframe(1)):
        if frame.f_code.co_name == "handle_msg":
            arguments: dict[str, Any] = local_variables(frame)
            data = arguments.get("msg", {}).get("content", {}).get("data")
            is_event = isinstance(data, dict) and data.get("method") in ("update", "custom")
            return arguments.get("self") if is_event else None
    return None


def _count_of(result: Any) -> int | None:
    """The n of `In[n]`."""
    return result.execution_count if result and result.info.store_history else None
