"""Which processes another one has started, however far they have strayed."""

import contextlib
import os
import sys

import psutil

from . import driver_users, processes
from .own_process import MARK, mark_of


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


def descendants(ancestor: psutil.Process) -> list[psutil.Process]:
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
    # A terminal multiplexer that a cell started also serves sessions opened from elsewhere.
    for each in list(found):
        with contextlib.suppress(psutil.Error):
            if each.name().lower().partition(":")[0] in ("tmux", "screen"):
                found -= {each, *each.children(recursive=True)}
    return sorted((each for each in found if processes.find(each.pid)), key=lambda each: each.pid)
