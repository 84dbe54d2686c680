"""Ask the operating system which processes have the GPU driver open.

A pid from NVML may belong to the container's host, or to a dead process whose forks keep its
memory. Both happen only on Linux, so elsewhere NVML is trusted.
"""

import contextlib
import os
import re
import sys
from pathlib import Path

import psutil

from . import processes, procfs

_DEVICE_FILE = re.compile(r"nvidia(\d+|-uvm)|dxg")
_CONTROL_FILES = ("nvidiactl", "dxg")
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_DATA_LOADER_WORKER = "pt_data_worker"  # PyTorch gives its workers this process name.


class DriverUsers:
    """Finds the processes that have the driver's device files open.

    Make it after reading NVML: the control file that NVML opens shows which folder has them.
    """

    def __init__(self) -> None:
        self._folder = _device_folder()

    @property
    def is_conclusive(self) -> bool:
        """Whether a local process with a listed pid and the driver open is surely that process."""
        return self._folder is not None and procfs.sees_host_pids()

    def includes(self, pid: int) -> bool | None:
        """Whether a process has the driver open. None means that we may not look at it."""
        if sys.platform != "linux":
            return True
        try:
            if self._folder is None:
                # With no device files to go by, a loaded driver library is the best evidence.
                return b"/libcuda" in Path(f"/proc/{pid}/maps").read_bytes()
            open_files = _open_files(pid)
        except PermissionError:
            return None
        except OSError:
            return False
        for path in open_files:
            if _DEVICE_FILE.fullmatch(path.name) and path.parent == self._folder:
                return True
        return False

    def mine(self) -> list[psutil.Process]:
        """Return this user's processes that have the driver open."""
        if sys.platform != "linux":
            return []
        users = []
        for process in psutil.process_iter():
            if processes.is_mine(process) and self.includes(process.pid):
                users.append(process)
        return users


def _device_folder() -> Path | None:
    if sys.platform != "linux":
        return None
    for path in [*_open_files("self"), *Path("/dev").glob("nvidiactl")]:
        if path.name in _CONTROL_FILES:
            return path.parent
    return None


def _open_files(pid: int | str) -> list[Path]:
    folder = f"/proc/{pid}/fd"
    paths = []
    for descriptor in os.listdir(folder):
        with contextlib.suppress(OSError):
            paths.append(Path(os.readlink(f"{folder}/{descriptor}")))
    return paths


def is_fork(pid: int) -> bool:
    """Whether a process still runs its parent's program, and so has its parent's open files."""
    flags = procfs.stat(pid, procfs.Stat.FLAGS)
    if flags is None:
        return False
    if flags == 0 and procfs.stat(1, procfs.Stat.FLAGS) == 0:  # gVisor reports no flags.
        return _looks_like_a_fork(pid)
    return bool(flags & _FORKED_WITHOUT_EXEC)


def _looks_like_a_fork(pid: int) -> bool:
    """Guess from the command line and the session, where the operating system does not say."""
    try:
        process = psutil.Process(pid)
        if process.ppid() and process.cmdline() == psutil.Process(process.ppid()).cmdline():
            return True
        if sys.platform == "win32" or processes.find(os.getsid(pid)):
            return False
        # The session's leader has died, so this is either its fork or a job that it started.
        # A job is neither a kernel nor a worker, and has several threads once it has started CUDA.
        is_a_worker = process.name() == _DATA_LOADER_WORKER or process.num_threads() == 1
        return is_a_worker or processes.describe(process).is_kernel
    except (psutil.Error, OSError):
        return False
