"""What a kernel tells the sidebar: its state, and its answers to the sidebar's requests."""

import os
from collections.abc import Callable
from typing import Any

import psutil

from ... import api
from ...errors import GpumemError
from ...pytorch import allocator
from ...results import as_json
from ...results.cells import Cell
from ...session import Session
from ...system import nvml_thread
from ...tracking import own_account
from .publisher import Publisher

_MOST_CELLS, _MOST_HOLDERS = 200, 30
_SEARCH_SECONDS = 3.0


class _Reply:
    """Reaches the sidebar as the JSON form of a user expression."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def _repr_json_(self) -> Any:
        return self._data


class Panel:
    """The sidebar asks for the holders whenever the state's `revision` is not theirs."""

    def __init__(self, session: Session, shell: Any) -> None:
        self._session = session
        self._cells_that_matter = 0
        self._holders: dict[str, Any] | None = None
        publisher = Publisher(shell, self._state)
        self.start, self.publish, self.stop = publisher.start, publisher.publish, publisher.stop

    @property
    def _revision(self) -> int:
        return self._session.changes + self._cells_that_matter

    def note_cell(self, cell: Cell) -> None:
        # A cell can rename memory without changing it. That matters once the holders are shown.
        if self._holders and any(level.allocated for level in self._session.levels):
            self._cells_that_matter += 1
            self.publish()
        elif cell.devices or cell.warnings:
            self.publish()

    def answer(self, request: str) -> _Reply:
        requests: dict[str, Callable[[], object]] = {
            "holders": self._refresh_holders,
            "preview": lambda: api.clean(dry_run=True),
            "clean": api.clean,
            "variables": lambda: api.release(dry_run=True),
        }
        try:
            return _Reply(as_json(requests[request]()))
        except GpumemError as error:
            return _Reply({"error": str(error)})
        finally:
            self._session.refresh()

    def _refresh_holders(self) -> dict[str, Any]:
        self._session.refresh()
        found = self._session.finder.find(seconds=_SEARCH_SECONDS)
        self._holders = {
            "revision": self._revision,
            "holders": as_json(found.holders[:_MOST_HOLDERS]),
            "unexplained": found.unexplained,
        }
        self.publish()
        return self._holders

    def _state(self) -> dict[str, Any]:
        """Sizes and names, and no values. This runs on the publisher's thread, at any moment."""
        session, entry = self._session, own_account.entry
        uses = own_account.uses(allocator.counters() if allocator.can_sample() else session.levels)
        own_pid = entry.pid
        if own_pid is None and any(use.reserved for use in uses) and not entry.is_local:
            own_pid = entry.identify(nvml_thread.read(), uses)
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
            "revision": self._revision,
            "holders": self._holders,
        }
