"""Keep the kernel's state file up to date.

A thread of its own writes the file, because the folder may be slow, full or gone.
"""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ...machine import folders, nvml_thread
from ...machine.account import Use
from ...pytorch import allocator, moved, spilled
from ...results.accounts import DeviceAccount
from ...results.cells import Cell
from ...results.diagnoses import Explanation
from ...results.holders import Holders
from ...session.session import Session
from ...tracking import own_account
from .. import state_file
from .open_diagnosis import OpenDiagnosis

# These are in seconds.
_WRITE_DELAY = 0.15  # With this delay, a run of quick cells costs one write.
_RETRY_DELAY = 1.0
_NVML_TIMEOUT = 0.5
_STOP_TIMEOUT = 1.0

_MAX_CELLS = 200
_MAX_HOLDERS = 30


class _Flags(NamedTuple):
    """These can change while the allocator's counters stay the same."""

    running: bool
    parked: int
    spilled: int
    diagnosis_id: int


class PanelState:
    """Track what the sidebar and the widget show of this kernel, and publish each change."""

    def __init__(self, session: Session, shell: Any) -> None:
        self.diagnosis = OpenDiagnosis(session)
        self._session = session
        self._writer = _Writer(connection_file(shell), self._gather)
        self._cells_that_may_rename = 0
        self._published_flags: _Flags | None = None
        self._holders: state_file.Holders | None = None

    def start(self) -> None:
        self._writer.start()

    def stop(self) -> None:
        self._writer.stop()

    def publish(self) -> None:
        self._writer.request_write()

    @property
    def revision(self) -> int:
        """The sidebar asks for the holders again whenever this number has changed."""
        return self._session.changes + self._cells_that_may_rename

    def note_cell(self, cell: Cell, source: str) -> None:
        self.diagnosis.note_cell(cell, source)
        # A cell can rename tensors and leave memory as it is. That matters once holders are shown.
        if self._holders and any(level.allocated for level in self._session.levels):
            self._cells_that_may_rename += 1
            self.publish()
        elif cell.devices or cell.warnings or self._published_flags != self._flags():
            self.publish()

    def note_search(self, result: Holders) -> None:
        largest = result.holders[:_MAX_HOLDERS]
        self._holders = state_file.Holders(
            revision=self.revision,
            holders=state_file.from_result(largest, list[state_file.Holder]),
            unexplained=result.unexplained,
            complete=result.complete,
        )
        self.publish()

    def recent_cells(self, count: int) -> list[Cell]:
        """List the last cells that got a footer, each with only the GPUs that its footer named."""
        cells: list[Cell] = []
        for cell in reversed(list(self._session.cells)):  # Another thread may append meanwhile.
            devices = tuple(device for device in cell.devices if device.is_worth_a_footer)
            if devices:
                cells.append(replace(cell, devices=devices))
            if len(cells) == count:
                break
        cells.reverse()
        return cells

    def _flags(self) -> _Flags:
        return _Flags(
            running=bool(self._session.spans),
            parked=moved.parked_bytes(),
            spilled=spilled.total_bytes(),
            diagnosis_id=id(self.diagnosis.current),
        )

    def _gather(self) -> state_file.State:
        """This runs on the writer's thread, and possibly in the middle of a cell."""
        flags = self._flags()
        self._published_flags = flags
        uses = self._uses()
        state = state_file.State(
            version=state_file.VERSION,
            pid=os.getpid(),
            started=psutil.Process().create_time(),
            nvml_pid=_own_nvml_pid(uses),
            uses=[state_file.Use(**use._asdict()) for use in uses],
            accounts=state_file.from_result(_accounts(uses), list[state_file.Account]),
            written=time.time(),
            running=flags.running,
            parked=flags.parked,
            spilled=flags.spilled,
            kept_folder=str(folders.own()),
            notice=self._session.notices.given,
            revision=self.revision,
            holders=self._holders,
            cells=state_file.from_result(self.recent_cells(_MAX_CELLS), list[state_file.Cell]),
        )
        warning = self._session.warner.current
        if warning:
            state.warning = state_file.from_result(warning, state_file.Alert)
        diagnosis = self.diagnosis.current
        if diagnosis:
            state.diagnosis = state_file.Diagnosis(
                cell=diagnosis.cell,
                cell_id=self.diagnosis.cell_id,
                summary=diagnosis.summary,
                remedy=_first_remedy(diagnosis),
                can_be_fixed=diagnosis._can_be_fixed,
            )
        return state

    def _uses(self) -> list[Use]:
        if allocator.can_sample():
            return own_account.uses(allocator.counters())
        return own_account.uses(self._session.levels)


def _own_nvml_pid(uses: list[Use]) -> int | None:
    entry = own_account.entry
    if entry.pid is None and not entry.is_local and any(use.reserved for use in uses):
        return entry.identify(nvml_thread.read(), uses)
    return entry.pid


def _accounts(uses: list[Use]) -> tuple[DeviceAccount, ...]:
    if allocator.can_sample() and any(use.has_context for use in uses):
        return own_account.devices_at_one_moment(_NVML_TIMEOUT) or ()
    return ()


def _first_remedy(diagnosis: Explanation) -> str:
    if diagnosis.remedies:
        return diagnosis.remedies[0].text
    return next(iter(diagnosis.advice), "")


class _Writer:
    """Write the state a moment after each request. Outside a kernel, do nothing."""

    def __init__(self, connection_file: str | None, gather: Callable[[], state_file.State]) -> None:
        self._path: Path | None = None
        if connection_file:
            self._path = Path(connection_file + state_file.SUFFIX)
        self._gather = gather
        self._pid = os.getpid()
        self._requested = threading.Event()
        self._stopped = threading.Event()
        self._file_lock = threading.Lock()

    def start(self) -> None:
        if self._path:
            threading.Thread(target=self._run, name="gpumem-state", daemon=True).start()
            atexit.register(self.stop)
            self.request_write()

    def request_write(self) -> None:
        self._requested.set()

    def stop(self) -> None:
        """End the thread, and remove the file."""
        atexit.unregister(self.stop)
        self._stopped.set()
        self._requested.set()
        if os.getpid() != self._pid:  # A forked child must leave the kernel's file alone.
            return
        if self._path and self._file_lock.acquire(timeout=_STOP_TIMEOUT):
            with contextlib.suppress(OSError):
                self._path.unlink()
            self._file_lock.release()

    def _run(self) -> None:
        while not self._stopped.is_set():
            self._requested.wait()
            if self._stopped.wait(_WRITE_DELAY):
                return
            self._requested.clear()
            # No failure here may disturb the notebook. The sidebar reports a missing file.
            with contextlib.suppress(Exception):
                self._write_until_done(self._gather())

    def _write_until_done(self, state: state_file.State) -> None:
        """Retry until a newer state is due. On Windows, a write fails while the server reads."""
        while True:
            try:
                self._write(state)
                return
            except OSError:
                pass
            if self._stopped.is_set() or self._requested.wait(_RETRY_DELAY):
                return

    def _write(self, state: state_file.State) -> None:
        with self._file_lock:
            if self._path and not self._stopped.is_set():
                state_file.write(self._path, state)


def connection_file(shell: Any) -> str | None:
    """Return the path of the kernel's connection file, or None outside a kernel."""
    kernel = getattr(shell, "kernel", None)
    app = getattr(kernel, "parent", None)
    path = getattr(app, "abs_connection_file", None)
    return path if isinstance(path, str) else None
