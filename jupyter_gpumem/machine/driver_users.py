"""What the operating system, not NVML, says about who has the GPU driver open.

NVML's pids may be the host's, or a dead process's. Only Linux has pid namespaces and forks that
keep a card's memory, so elsewhere its word stands.
"""

import contextlib
import os
import re
import sys
from pathlib import Path

import psutil

from . import processes

_DEVICE_FILE = re.compile(r"nvidia(\d+|-uvm)|dxg")
_CONTROL_FILE = re.compile(r"nvidiactl|dxg")
_TERMINAL_FIELD, _FLAGS_FIELD = 4, 6  # in /proc/PID/stat, after the name
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_DATA_LOADER_WORKER = "pt_data_worker"  # the name that PyTorch gives one
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel's fixed number for the first one


def _open_files(pid: int | str) -> list[Path]:
    folder, found = f"/proc/{pid}/fd", []
    for name in os.listdir(folder):
        with contextlib.suppress(OSError):
            found.append(Path(os.readlink(f"{folder}/{name}")))
    return found


class DriverUsers:
    """Make one after NVML has been read: the file that NVML opened shows where the others are."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        if sys.platform == "linux":
            paths = [*_open_files("self"), *Path("/dev").glob("nvidiactl")]
            folders = [path.parent for path in paths if _CONTROL_FILE.fullmatch(path.name)]
            self._folder = folders[0] if folders else None

    @property
    def can_vouch(self) -> bool:
        """Whether a listed pid that has the driver open here is surely that very process."""
        return self._folder is not None and sees_host_pids()

    def includes(self, pid: int) -> bool | None:
        """None if we may not look, as at another user's process."""
        if sys.platform != "linux":
            return True
        try:
            if self._folder is None:  # no device files to go by: take the next best evidence
                return b"/libcuda" in Path(f"/proc/{pid}/maps").read_bytes()
            devices = [path for path in _open_files(pid) if _DEVICE_FILE.fullmatch(path.name)]
            return any(path.parent == self._folder for path in devices)
        except PermissionError:
            return None
        except OSError:
            return False

    def mine(self) -> list[psutil.Process]:
        everyone = psutil.process_iter() if sys.platform == "linux" else ()
        return [each for each in everyone if processes.is_mine(each) and self.includes(each.pid)]


def is_fork(pid: int) -> bool:
    """Whether it still runs its parent's program, and so has its parent's files."""
    flags = _flags(pid)
    if flags == 0 and _flags(1) == 0:  # gVisor has none
        return _looks_like_a_fork(pid)
    return bool((flags or 0) & _FORKED_WITHOUT_EXEC)


def has_terminal(pid: int) -> bool:
    return bool(_status_field(pid, _TERMINAL_FIELD))


def _flags(pid: int) -> int | None:
    return _status_field(pid, _FLAGS_FIELD)


def _status_field(pid: int, place: int) -> int | None:
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[place])
    except OSError:
        return None


def _looks_like_a_fork(pid: int) -> bool:
    """It has its parent's command line. Or it has lost its session's leader, and is no job that
    the leader started: a job is no kernel or worker, and has threads once it has started CUDA."""
    try:
        process = psutil.Process(pid)
        if process.ppid() and process.cmdline() == psutil.Process(process.ppid()).cmdline():
            return True
        if sys.platform == "win32" or processes.find(os.getsid(pid)):
            return False
        is_a_worker = process.name() == _DATA_LOADER_WORKER or process.num_threads() == 1
        return is_a_worker or processes.describe(process).is_kernel
    except (psutil.Error, OSError):
        return False


def sees_host_pids() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE
    except OSError:
        return sys.platform != "linux"
