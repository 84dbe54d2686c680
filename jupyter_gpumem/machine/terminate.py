"""End processes: with SIGTERM, and after a grace period with SIGKILL."""

import contextlib
import time
from collections.abc import Callable, Container, Iterable

import psutil

from . import lineage, processes

_GRACE = 0.4  # seconds


def wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return met


def end(targets: Iterable[psutil.Process], grace: float = _GRACE) -> list[psutil.Process]:
    """Returns those that survive. psutil checks each one's start time before it signals."""
    left = list(targets)

    def all_gone() -> bool:
        left[:] = [each for each in left if each.is_running() and processes.find(each.pid)]
        return not left

    for signal, seconds in ((psutil.Process.terminate, grace), (psutil.Process.kill, _GRACE)):
        for process in left:
            with contextlib.suppress(psutil.Error):
                signal(process)
        wait_until(all_gone, seconds)
    return left


def end_descendants(ancestor: psutil.Process, spared: Container[int | None] = ()) -> list[int]:
    """Returns the pids ended, and spares detached jobs.

    A pool replaces its workers, so look again, without the grace.
    """
    ended: list[int] = []
    for grace in (_GRACE, 0, 0):
        found = [each for each in lineage.family(ancestor).attached if each.pid not in spared]
        if not found:
            break
        end(found, grace)
        ended += [each.pid for each in found]
    return ended
