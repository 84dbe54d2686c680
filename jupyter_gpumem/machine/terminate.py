"""End processes: first with SIGTERM, and after a grace period with SIGKILL."""

import contextlib
import time
from collections.abc import Callable, Container, Iterable

import psutil

from . import lineage, processes

_GRACE_SECONDS = 0.4
_POLL_SECONDS = 0.02


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Return whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True


def end(targets: Iterable[psutil.Process], grace: float = _GRACE_SECONDS) -> list[psutil.Process]:
    """End these processes, and return those that survive."""
    survivors = _signal_and_wait(list(targets), psutil.Process.terminate, grace)
    return _signal_and_wait(survivors, psutil.Process.kill, _GRACE_SECONDS)


def end_descendants(ancestor: psutil.Process, spared: Container[int | None] = ()) -> list[int]:
    """End a process's descendants, except detached jobs, and return their pids."""
    ended: list[int] = []
    # A pool replaces the workers that it loses, so look twice more, and give those no grace.
    for grace in (_GRACE_SECONDS, 0, 0):
        attached = lineage.family(ancestor).attached
        targets = [process for process in attached if process.pid not in spared]
        if not targets:
            break
        end(targets, grace)
        ended += [process.pid for process in targets]
    return ended


def _signal_and_wait(
    targets: list[psutil.Process], send: Callable[[psutil.Process], None], seconds: float
) -> list[psutil.Process]:
    """Return the survivors. psutil checks start times first, so a reused pid gets no signal."""
    for process in targets:
        with contextlib.suppress(psutil.Error):
            send(process)
    wait_until(lambda: not _still_alive(targets), seconds)
    return _still_alive(targets)


def _still_alive(targets: list[psutil.Process]) -> list[psutil.Process]:
    return [process for process in targets if process.is_running() and processes.find(process.pid)]
