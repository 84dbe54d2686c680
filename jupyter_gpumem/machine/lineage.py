"""Which processes another one has started, however far they have strayed."""

import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from . import driver_users, processes
from .own_process import MARK, mark_of


class Family(NamedTuple):
    """A kernel's descendants, by what its end means for them."""

    attached: list[psutil.Process]  # These end with it.
    detached: list[psutil.Process]  # These are jobs that the user meant to outlast it.


def session_and_group(pid: int) -> tuple[int, ...]:
    if sys.platform == "win32":
        return ()
    try:
        return os.getsid(pid), os.getpgid(pid)
    except OSError:
        return ()


def _is_fork_of(process: psutil.Process, kernel: psutil.Process) -> bool:
    same = processes.arguments(process) == kernel.cmdline() and process.cwd() == kernel.cwd()
    return same and driver_users.is_fork(process.pid)


def kernel_above(process: psutil.Process) -> int | None:
    """The pid of the kernel that started it: a parent, or the one whose mark it has."""
    with contextlib.suppress(psutil.Error):
        for parent in process.parents():
            if processes.describe(parent).is_kernel:
                return parent.pid
        mark = processes.environment(process).get(MARK, "")
        pid = mark.partition(":")[0]
        marker = processes.find(int(pid)) if pid.isdecimal() else None
        if marker and mark_of(marker) == mark and processes.describe(marker).is_kernel:
            return marker.pid
    return None


def family(kernel: psutil.Process) -> Family:
    found = Family([], [])
    for process in _descendants(kernel):
        with contextlib.suppress(psutil.Error):
            if _is_detached(process, kernel) and not _keeps_memory_of(process, kernel):
                found.detached.append(process)
            else:
                found.attached.append(process)
    return found


def is_in_group(process: psutil.Process, leader: int) -> bool:
    return session_and_group(process.pid)[1:] == (leader,)


def _is_detached(process: psutil.Process, kernel: psutil.Process) -> bool:
    """Whether it or the job that it works for was started with `nohup`, `setsid` or `&`."""
    if sys.platform == "win32":
        return False
    if _ignores_hangups(process) and not _ignores_hangups(kernel):
        return True
    parents = process.parents()
    if kernel not in parents:  # The shell that started it has left it behind.
        return True
    job = [process, *parents[: parents.index(kernel)]]
    return any(_is_on_its_own(member, kernel) for member in job)


def _is_on_its_own(process: psutil.Process, kernel: psutil.Process) -> bool:
    """A running `!command` has a group of its own too, but on a terminal of the kernel's."""
    has_left = session_and_group(process.pid) != session_and_group(kernel.pid)
    return has_left and not driver_users.has_terminal(process.pid)


def _ignores_hangups(process: psutil.Process) -> bool:
    if sys.platform != "linux":
        return False
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_bytes().splitlines():
            if line.startswith(b"SigIgn:"):
                ignored_signals = int(line.split()[1], 16)
                return bool(ignored_signals & 1 << (signal.SIGHUP - 1))
    return False


def _keeps_memory_of(process: psutil.Process, kernel: psutil.Process) -> bool:
    """A fork that has inherited the driver's files keeps the kernel's GPU memory in use."""
    runs_the_same = processes.arguments(process) == kernel.cmdline()
    if not driver_users.is_fork(process.pid) or not (runs_the_same or process.ppid() == kernel.pid):
        return False
    return driver_users.DriverUsers().includes(process.pid) is not False


def _descendants(ancestor: psutil.Process) -> list[psutil.Process]:
    """Its children's tree, and the user's processes that left that tree when a parent exited."""
    found: set[psutil.Process] = set()
    with contextlib.suppress(psutil.NoSuchProcess):
        found.update(ancestor.children(recursive=True))
        mark, started, words = mark_of(ancestor), ancestor.create_time(), ancestor.cmdline()
        # Only a kernel's command line is unique, since it names its connection file.
        is_unique = processes.describe(ancestor).is_kernel and any(".json" in w for w in words)
        launchers = set(ancestor.parents())
        for other in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if other.create_time() < started or other == ancestor or other in launchers:
                    continue
                if processes.is_mine(other) and (
                    session_and_group(other.pid)[:1] == (ancestor.pid,)
                    or processes.environment(other).get(MARK) == mark
                    or (is_unique and _is_fork_of(other, ancestor))
                ):
                    found.update([other, *other.children(recursive=True)])
    return sorted((each for each in found if processes.find(each.pid)), key=lambda each: each.pid)
