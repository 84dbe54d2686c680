"""What a kernel puts in its state file: sizes and names, and no values."""

import os
import time
from typing import Any

import psutil

from ...machine import nvml_thread
from ...pytorch import allocator, moved
from ...results import as_json
from ...results.cells import Cell
from ...results.diagnoses import Explanation
from ...session.session import Session
from ...tracking import own_account
from .publisher import Publisher

_MOST_CELLS = 200
_NVML_SECONDS = 0.5


class PanelState:
    """It is gathered on the publisher's thread, at any moment."""

    def __init__(self, session: Session, shell: Any, requests: list[str]) -> None:
        self._session, self._requests = session, requests
        self._cells_that_matter = 0
        self._answered: Explanation | None = None  # the last error, once something has changed
        self._written: tuple[object, ...] = ()
        self.holders: dict[str, Any] | None = None
        publisher = Publisher(shell, self._gather)
        self.start, self.publish, self.stop = publisher.start, publisher.publish, publisher.stop

    @property
    def revision(self) -> int:
        return self._session.changes + self._cells_that_matter

    @property
    def diagnosis(self) -> Explanation | None:
        """Of the last GPU error, for as long as its remedy is the next step."""
        last = self._session.last_diagnosis
        return None if last is self._answered else last

    def note_cell(self, cell: Cell) -> None:
        diagnosis = self.diagnosis
        if diagnosis and diagnosis.cell != cell.count and cell.devices:
            self._answered = diagnosis
        # A cell can rename memory without changing it. That matters once the holders are shown.
        if self.holders and any(level.allocated for level in self._session.levels):
            self._cells_that_matter += 1
            self.publish()
        elif cell.devices or cell.warnings or self._written != self._flags():
            self.publish()

    def note_action(self) -> None:
        self._answered = self.diagnosis or self._answered
        self.publish()

    def _flags(self) -> tuple[object, ...]:
        """What can change with no change in the counters."""
        session = self._session
        has_kept = bool(session.kept_files)
        return bool(session.spans), moved.parked_bytes(), id(self.diagnosis), has_kept

    def _gather(self) -> dict[str, Any]:
        session, entry = self._session, own_account.entry
        self._written = self._flags()
        uses = own_account.uses(allocator.counters() if allocator.can_sample() else session.levels)
        own_pid = entry.pid
        if own_pid is None and any(use.reserved for use in uses) and not entry.is_local:
            own_pid = entry.identify(nvml_thread.read(), uses)
        accounts = None
        if allocator.can_sample() and any(use.has_context for use in uses):
            accounts = own_account.devices_at_one_moment(_NVML_SECONDS)
        warning = None
        if alert := session.warner.current:
            warning = {"kind": alert.kind, "headline": alert.headline, "notes": alert.notes}
        return {
            "pid": os.getpid(),
            "started": psutil.Process().create_time(),
            "nvml_pid": own_pid,
            "notice": session.notices.given,
            "uses": [use._asdict() for use in uses],
            "cells": as_json([cell for cell in list(session.cells) if cell.devices][-_MOST_CELLS:]),
            "warning": warning,
            "revision": self.revision,
            "holders": self.holders,
            "written": time.time(),
            "accounts": as_json(accounts or ()),
            "running": self._written[0],
            "parked": self._written[1],
            "has_kept": self._written[3],
            "diagnosis": _in_brief(self.diagnosis),
            "requests": self._requests,
        }


def _in_brief(found: Explanation | None) -> dict[str, Any] | None:
    if found is None:
        return None
    first = found.remedies[0] if found.remedies else None
    return {
        "cell": found.cell,
        "summary": found.summary,
        "remedy": first.text if first else "".join(found.advice[:1]),
        "code": "%gpumem fix" if first and not first._is_advice else None,
    }
