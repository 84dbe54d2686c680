"""Find the processes that a kernel has started, including those that have left its process tree."""

import contextlib
import os
import sys
from typing import NamedTuple

import psutil

from . import driver_users, processes, procfs
from .own_process import MARK, mark_of


class Family(NamedTuple):
    """A kernel's descendants, divided by what should happen to them when the kernel ends."""

    attached: list[psutil.Process]  # These end with the kernel.
    detached: list[psutil.Process]  # These are jobs that the user meant to outlast the kernel.


class Leaders(NamedTuple):
    """The pids that a process's session and process group are named after."""

    session: int
    group: int


def leaders_of(pid: int) -> Leaders | None:
    if sys.platform == "win32":
        return None
    try:
        return Leaders(os.getsid(pid), os.getpgid(pid))
    except OSError:
        return None


def is_in_group(process: psutil.Process, leader: int) -> bool:
    leaders = leaders_of(process.pid)
    return leaders is not None and leaders.group == leader


def _is_in_session(process: psutil.Process, leader: int) -> bool:
    leaders = leaders_of(process.pid)
    return leaders is not None and leaders.session == leader


def kernel_above(process: psutil.Process) -> int | None:
    """Return the pid of the kernel that started a process, from its parents or from its mark."""
    with contextlib.suppress(psutil.Error):
        for parent in process.parents():
            if processes.describe(parent).is_kernel:
                return parent.pid
        mark = processes.environment(process).get(MARK, "")
        pid = mark.partition(":")[0]
        if not pid.isdecimal():
            return None
        starter = processes.find(int(pid))
        if starter and mark_of(starter.pid) == mark and processes.describe(starter).is_kernel:
            return starter.pid
    return None


def family(kernel: psutil.Process) -> Family:
    members = Family(attached=[], detached=[])
    for process in _descendants(kernel):
        with contextlib.suppress(psutil.Error):
            if _is_detached(process, kernel) and not _keeps_memory_of(process, kernel):
                members.detached.append(process)
            else:
                members.attached.append(process)
    return members


def _is_detached(process: psutil.Process, kernel: psutil.Process) -> bool:
    """Whether a process, or the job that it is part of, was started by `nohup`, `setsid` or `&`."""
    if sys.platform == "win32":
        return False
    if procfs.ignores_hangups(process.pid) and not procfs.ignores_hangups(kernel.pid):
        return True
    parents = process.parents()
    if kernel not in parents:  # The shell that started the process has exited.
        return True
    job = [process, *parents[: parents.index(kernel)]]
    return any(_is_on_its_own(member, kernel) for member in job)


def _is_on_its_own(process: psutil.Process, kernel: psutil.Process) -> bool:
    """Whether a process has left the kernel's session or process group to run in the background.

    A running `!command` has its own group too, but the kernel has given it a terminal.
    """
    has_left = leaders_of(process.pid) != leaders_of(kernel.pid)
    return has_left and not procfs.has_terminal(process.pid)


def _keeps_memory_of(process: psutil.Process, kernel: psutil.Process) -> bool:
    """Whether a process is a fork with the driver's files, which keep the kernel's GPU memory."""
    runs_the_kernel = processes.arguments(process) == kernel.cmdline()
    if not driver_users.is_fork(process.pid):
        return False
    if not runs_the_kernel and process.ppid() != kernel.pid:
        return False
    return driver_users.DriverUsers().includes(process.pid) is not False


def _descendants(ancestor: psutil.Process) -> list[psutil.Process]:
    """Return the live descendants, in the order of their pids."""
    descendants: set[psutil.Process] = set()
    with contextlib.suppress(psutil.NoSuchProcess):
        descendants.update(ancestor.children(recursive=True))
        descendants.update(_strays(ancestor))
    alive = [process for process in descendants if processes.find(process.pid)]
    return sorted(alive, key=lambda process: process.pid)


def _strays(ancestor: psutil.Process) -> list[psutil.Process]:
    """Search all the user's processes for descendants that left the tree when a parent exited."""
    mark = mark_of(ancestor.pid)
    started = ancestor.create_time()
    launchers = set(ancestor.parents())
    # Only a kernel's command line is unique, because it names the kernel's connection file.
    names_a_file = any(".json" in word for word in ancestor.cmdline())
    has_unique_command = names_a_file and processes.describe(ancestor).is_kernel

    def is_descendant(process: psutil.Process) -> bool:
        if process.create_time() < started or process == ancestor or process in launchers:
            return False
        if not processes.is_mine(process):
            return False
        if _is_in_session(process, ancestor.pid):
            return True
        if processes.environment(process).get(MARK) == mark:
            return True
        return has_unique_command and _is_fork_of(process, ancestor)

    strays = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if is_descendant(process):
                strays += [process, *process.children(recursive=True)]
    return strays


def _is_fork_of(process: psutil.Process, kernel: psutil.Process) -> bool:
    if processes.arguments(process) != kernel.cmdline() or process.cwd() != kernel.cwd():
        return False
    return driver_users.is_fork(process.pid)
