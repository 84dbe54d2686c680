"""Listen to IPython's events, and make each cell a span."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from ...errors import logging_our_faults
from ...session.frontend import Detail
from ...tracking.span import Span
from . import command_output, running, spill_hook, watch
from .frontend import ShellFrontend
from .wake_hook import WakeHook


class Hooks:
    """A cell that runs inside another, as under `%%capture`, counts as a part of the outer one.

    A subshell's cells run on a thread of their own, so each thread has its own open cell.
    """

    def __init__(self, frontend: ShellFrontend) -> None:
        self._frontend = frontend
        self._session = frontend.session
        self._shell = frontend.shell
        self._error_before_the_cell = _last_error_id()
        self.waking = WakeHook(frontend, self.own_span, self._begin_again)
        self._spilling = spill_hook.SpillHook(frontend)
        self._events: dict[str, Callable[..., None]] = {
            "pre_execute": self._before_any_execution,
            "post_execute": frontend.idle.end,
            "pre_run_cell": self._before_cell,
            "post_run_cell": self._after_cell,
        }

    def install(self) -> None:
        for event, hook in self._events.items():
            self._shell.events.register(event, hook)
        self._shell.input_transformers_cleanup.append(self._strip_our_magic)
        with logging_our_faults():
            self._track_the_rest_of_this_cell()

    def remove(self) -> None:
        for event, hook in self._events.items():
            self._shell.events.unregister(event, hook)
        with contextlib.suppress(ValueError):
            self._shell.input_transformers_cleanup.remove(self._strip_our_magic)
        self.waking.remove()
        self._spilling.remove()

    def own_span(self) -> Span | None:
        """Return the span of the cell that this thread is running."""
        for span in self._session.own_spans():
            if span.subject == "cell":
                return span
        return None

    def watch(self, options: watch.Options) -> None:
        span = self.own_span()
        if span:
            span.prints_json |= options.json
            self._session.watch(span, Detail(options.lines, options.layers))

    def spill(self, flags: str) -> None:
        span = self.own_span()
        if span:
            self._spilling.before_cell(span, flags)

    def _track_the_rest_of_this_cell(self) -> None:
        """The cell that loads the extension may go on to use the GPU."""
        result = running.execution()
        if result is None or not running.is_inside_a_cell():
            return
        self._frontend.idle.begin(by_the_user=True)
        if self._is_a_cell(result.info):
            self._begin(result.info)

    def _before_any_execution(self) -> None:
        """IPython calls this for a cell, a front end's hidden request, and a widget's message."""
        with logging_our_faults():
            panel = self._frontend.panel
            result = running.execution()
            comm = None if result else running.comm_of_a_widget_event()
            by_the_user = comm is not None or running.count_of(result) is not None
            self._frontend.idle.begin(by_the_user)
            if by_the_user or (result and not result.info.silent):
                panel.has_run_since_the_keep = True
            # What a hidden request allocates must not be charged to the last cell.
            self._session.origins.catch_up()
            if comm is not None and comm.comm_id not in panel.own_buttons:
                self.waking.before_widget_event(comm)

    def _before_cell(self, info: Any) -> None:
        with logging_our_faults():
            if not running.is_inside_a_cell() and self._is_a_cell(info):
                self.waking.before_cell(info.raw_cell)
                self._begin(info)
            self._follow_the_first_line(info.raw_cell)

    def _follow_the_first_line(self, source: str) -> None:
        options = watch.options_of(source)
        if options:
            self.watch(options)
        flags = spill_hook.flags_of(source)
        if flags is not None:
            self.spill(flags)
        if options or flags is not None:  # The other magic may stand on the next line.
            self._follow_the_first_line(source.lstrip().partition("\n")[2])

    def _begin_again(self) -> None:
        """Start the span anew, so that tensors resumed for a cell do not count as its own."""
        result = running.execution()
        if result and not running.is_inside_a_cell():
            self._begin(result.info)
            self._follow_the_first_line(result.info.raw_cell)

    def _is_a_cell(self, info: Any) -> bool:
        """VS Code's hidden executions are not silent, and differ only in leaving no history."""
        is_hidden = hasattr(self._shell, "kernel") and not info.store_history
        return not is_hidden or _starts_with_our_magic(info.raw_cell)

    def _begin(self, info: Any) -> None:
        unfinished = self.own_span()
        if unfinished:
            self._spilling.after_cell(unfinished, KeyboardInterrupt())
            self._session.abandon(unfinished)
        self._error_before_the_cell = _last_error_id()
        count = running.count_of(running.execution())
        span = self._session.begin(info.raw_cell, count, getattr(info, "cell_id", None))
        command_output.listen(span)
        if self._frontend.panel.widget:
            self._frontend.panel.widget.before_cell()

    def _after_cell(self, result: Any) -> None:
        # An interrupt that lands here was meant for the cell, which is already over.
        with contextlib.suppress(KeyboardInterrupt), logging_our_faults():
            span = self.own_span()
            if span is None or running.is_inside_a_cell():
                return
            self._frontend.idle.end_all()
            span.count = running.count_of(result)
            succeeded = bool(result and result.success)
            error = self._error_of(result)
            try:
                self._spilling.after_cell(span, error)
            finally:
                cell = self._session.end(span, succeeded, error)
            panel = self._frontend.panel
            panel.state.note_cell(cell, span.source)
            if panel.widget:
                has_news = bool(cell.devices or cell.warnings or not cell.ok)
                panel.widget.after_cell(has_news)

    def _error_of(self, result: Any) -> BaseException | None:
        error: BaseException | None = getattr(result, "error_in_exec", None)
        if error is None and _last_error_id() != self._error_before_the_cell:
            # `%run` and `%%capture` show an error without raising it.
            error = getattr(sys, "last_value", None)
        if type(error).__name__ == "UsageError":
            # A magic's complaint may quote a GPU error that the user pasted.
            return None
        return error

    def _strip_our_magic(self, lines: list[str]) -> list[str]:
        """Take `%%gpuwatch` or `%%gpuspill` off a cell, so that the rest runs as a plain cell."""
        if not lines or not _starts_with_our_magic(lines[0]):
            return lines
        if running.is_inside_a_cell():
            # A magic such as `%%time` is about to run these lines, and no hook will be called.
            self._follow_the_first_line(lines[0])
        body = lines[1:] or ["\n"]
        # The earlier transformers have not seen the body as a cell. It may be indented.
        for transform in self._shell.input_transformers_cleanup:
            body = transform(body)
        return body


def _starts_with_our_magic(source: str) -> bool:
    return watch.options_of(source) is not None or spill_hook.flags_of(source) is not None


def _last_error_id() -> tuple[int, int]:
    """A reference would keep the error's frames alive, and an exception can have no weak one."""
    return id(getattr(sys, "last_value", None)), id(getattr(sys, "last_traceback", None))
