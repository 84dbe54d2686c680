"""The front end that a session has in IPython."""

import contextlib
import gc
import os
import sys
import threading
import time
from typing import Any

from ...display import text
from ...display.document import Document, Text
from ...keep.files import Identity
from ...move.idle import IdleParking
from ...move.waking import Waker
from ...results import to_json
from ...results.diagnoses import Brief
from ...session.session import Session
from ...session.views import document_for
from ...session.wording import MAGICS
from . import notebook_name
from .output import Output
from .panel import Panel
from .publisher import connection_file
from .roots import ShellRoots
from .settings import GpuMem

# The cell's output and status get this long to reach the browser before the kernel ends.
_SECONDS_TO_REPLY = 0.5


class Released(Exception):
    """A release raises this, so that the cells queued behind it do not run."""

    def _render_traceback_(self) -> list[str]:
        return ["The kernel is ending. Cells that were queued will not run."]


class ShellFrontend:
    """Each load of the extension makes a new one, with a new session."""

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.roots = ShellRoots(shell)
        self.wording = MAGICS
        self.settings = GpuMem(parent=shell)
        self.output = Output(shell)
        self.session = Session(self)
        self.waker = Waker(self.session.mover, self.show)
        self.panel = Panel(self.session, shell)
        self.idle = IdleParking(
            self.session,
            self.waker,
            minutes=lambda: self.settings.park_after_minutes,
            note_parked=self.panel.note_action,
        )
        self._last_error: BaseException | None = None

    def cells(self) -> list[str]:
        return list(self.shell.history_manager.input_hist_parsed)

    def typed_cells(self) -> list[str]:
        return list(self.shell.history_manager.input_hist_raw)

    def offer_cell(self, source: str) -> None:
        self.panel.state.diagnosis.note_correction(source)
        self.shell.set_next_input(source, replace=False)

    def identity(self) -> Identity:
        file = connection_file(self.shell)
        kernel = os.path.basename(file) if file else None
        return Identity(self._notebook(file), kernel, self.shell.starting_dir)

    def _notebook(self, file: str | None) -> str | None:
        in_vs_code: str | None = self.shell.user_ns.get("__vsc_ipynb_file__")
        if in_vs_code:
            return in_vs_code
        name_at_the_start = os.environ.get("JPY_SESSION_NAME")
        if name_at_the_start and file:
            return notebook_name.present_name(file, name_at_the_start)
        return name_at_the_start

    def show(self, result: object, as_json: bool = False) -> None:
        if as_json:
            print(to_json(result), flush=True)
        else:
            self.output.show(document_for(result, self.wording), metadata=_metadata(result))

    def as_text(self, result: object) -> str:
        return text.render(document_for(result, self.wording))

    def show_progress(self, line: str) -> None:
        self.output.show_progress(line)

    def note_change(self) -> None:
        self.panel.state.publish()

    def end_process(self) -> None:
        self.end_process_soon()
        raise Released

    def end_process_soon(self) -> None:
        """In a kernel this returns, and the end comes once the request has had time to reply."""
        # On a dead context, freeing a pinned tensor aborts the process, and the traceback has some.
        gc.disable()
        from ...keep import release

        self._last_error = getattr(sys, "last_value", None)
        # No failure may stand in the way of the release.
        with contextlib.suppress(Exception):
            self.shell.history_manager.writeout_cache()
        with contextlib.suppress(Exception):
            self.panel.retire_the_widget(
                Document([Text("This kernel has been released.", "muted")])
            )
        if getattr(self.shell, "kernel", None) is None:
            release.exit_now(self.roots)
        # A client that does not stop on errors would still send its next cell.
        self.shell.events.register("pre_execute", _wait_for_the_end)
        threading.Timer(_SECONDS_TO_REPLY, release.exit_now, [self.roots]).start()


def _metadata(result: object) -> dict[str, Any]:
    """JupyterLab puts a Fix button under a cell that has an output with this mark."""
    if isinstance(result, Brief) and result.explanation._can_be_fixed:
        return {"gpumem": {"fix": result.explanation.cell}}
    return {}


def _wait_for_the_end() -> None:
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            time.sleep(1)
