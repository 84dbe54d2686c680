"""Read Linux's /proc directly, for facts that psutil lacks or that are needed without importing it.

Where there is no /proc, each function answers as it does for a process that has exited.
"""

import contextlib
import enum
import os
import signal
import sys
from pathlib import Path

_HOST_PID_NAMESPACE = "pid:[4026531836]"  # Linux gives its first namespace this fixed number.


class Stat(enum.IntEnum):
    """The position of a field in /proc/PID/stat, counted from after the process's name."""

    TERMINAL = 4
    FLAGS = 6
    START_TIME = 19


def stat(pid: int, field: Stat) -> int | None:
    try:
        line = Path(f"/proc/{pid}/stat").read_bytes()
    except OSError:
        return None
    after_the_name = line.rpartition(b")")[2]
    return int(after_the_name.split()[field])


def has_terminal(pid: int) -> bool:
    return bool(stat(pid, Stat.TERMINAL))


def ignores_hangups(pid: int) -> bool:
    """Whether a process ignores SIGHUP, as it does under `nohup`."""
    if sys.platform != "linux":
        return False
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_bytes().splitlines():
            if line.startswith(b"SigIgn:"):
                ignored_signals = int(line.split()[1], 16)
                return bool(ignored_signals & (1 << (signal.SIGHUP - 1)))
    return False


def sees_host_pids() -> bool:
    """Whether pids here are the ones that NVML lists. In most containers they are not."""
    try:
        return os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE
    except OSError:
        return sys.platform != "linux"
