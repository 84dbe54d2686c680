"""What a kernel tells the sidebar: its state, and its answers to the sidebar's requests."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import psutil

from .. import api
from ..errors import GpumemError
from ..ledger import own_account
from ..probes import nvml_thread
from ..results import as_json

if TYPE_CHECKING:
    from .tracker import Tracker

_MOST_CELLS, _MOST_HOLDERS = 200, 30
_SEARCH_SECONDS = 3.0


def gather(tracker: "Tracker") -> dict[str, Any]:
    """The contents of the state file. It has sizes and names, and no values."""
    uses, entry = own_account.uses(), own_account.entry
    own_pid = entry.pid
    if own_pid is None and any(use.reserved for use in uses) and not entry.is_local:
        own_pid = entry.identify(nvml_thread.read(), uses)
    cells = [cell for cell in list(tracker.cells) if cell.devices][-_MOST_CELLS:]
    gpu = tracker.gpu_so_far
    warning = gpu and gpu.alerts.current
    return {
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
        "nvml_pid": own_pid,
        "notice": tracker.notices.said,
        "uses": [use._asdict() for use in uses],
        "cells": as_json(cells),
        "warning": warning
        and {"kind": warning.kind, "headline": warning.headline, "notes": warning.notes},
        "revision": gpu.revision if gpu else 0,
        "holders": gpu and gpu.panel_holders,
    }


class _Reply:
    """Reaches the sidebar as the JSON form of a user expression."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def _repr_json_(self) -> Any:
        return self._data


def answer(request: str) -> _Reply:
    requests: dict[str, Callable[[], object]] = {
        "holders": _refresh_holders,
        "preview": lambda: api.clean(dry_run=True),
        "clean": api.clean,
        "variables": lambda: api.release(dry_run=True),
    }
    try:
        return _Reply(as_json(requests[request]()))
    except GpumemError as error:
        return _Reply({"error": str(error)})
    finally:
        api._tracker().gpu.catch_up()


def _refresh_holders() -> dict[str, Any]:
    from ..holders.report import find_holders

    tracker = api._tracker()
    tracker.gpu.catch_up()
    found = find_holders(tracker.shell, tracker.gpu.origins, seconds=_SEARCH_SECONDS)
    tracker.gpu.panel_holders = {
        "revision": tracker.gpu.revision,
        "holders": as_json(found.holders[:_MOST_HOLDERS]),
        "unexplained": found.unexplained,
    }
    tracker.publisher.publish()
    return tracker.gpu.panel_holders
