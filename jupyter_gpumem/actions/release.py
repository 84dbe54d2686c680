"""End this kernel's own process and all that it started: the only way to free the context."""

import contextlib
import os
import sys
import threading
import time
from dataclasses import dataclass
from types import ModuleType

import psutil

from ..ledger import own_account
from ..probes import lineage, nvml_thread
from ..probes.shell import Shell, variable_names
from . import ending

_TIME_TO_REPLY = 0.5  # seconds, for the cell's output and status to reach the front end


@dataclass(frozen=True)
class Release:
    pid: int
    dry_run: bool
    bytes: int | None  # on all cards: this process's and its descendants'
    descendants: tuple[int, ...]
    variables: tuple[str, ...]


class Released(Exception):
    """Raised so that the cells queued behind a release do not run."""

    def _render_traceback_(self) -> list[str]:
        return ["The kernel is ending. Cells that were queued will not run."]


def plan(shell: Shell, dry_run: bool) -> Release:
    descendants = tuple(each.pid for each in lineage.descendants(psutil.Process()))
    reading = nvml_thread.read(timeout=0.5)
    parts = [n for d in own_account.devices(reading) for n in (d.allocated, d.cached, d.overhead)]
    parts += [(card.processes or {}).get(pid, 0) for card in reading.cards for pid in descendants]
    names = (n for n in variable_names(shell) if type(shell.user_ns.get(n)) is not ModuleType)
    total = None if None in parts else sum(filter(None, parts))
    return Release(os.getpid(), dry_run, total, descendants, tuple(names))


def carry_out(shell: Shell) -> None:
    """In a kernel this returns, and the end comes once the cell has had time to reply."""
    with contextlib.suppress(Exception):  # nothing may stand in the way of the release
        shell.history_manager.writeout_cache()
    if getattr(shell, "kernel", None) is None:
        _exit()
    # A client that does not stop on errors would still send its next cell.
    shell.events.register("pre_execute", _wait_for_the_end)
    threading.Timer(_TIME_TO_REPLY, _exit).start()


def _wait_for_the_end() -> None:
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            time.sleep(1)


def _exit() -> None:
    try:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        ending.end_descendants(psutil.Process())
    finally:
        os._exit(0)  # a clean shutdown can hang on a stuck thread or CUDA call
