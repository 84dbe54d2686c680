"""Remember this process's first environment, and mark the processes that it starts.

`%load_ext` runs this code. On Linux it avoids psutil, which is slow to import.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from . import procfs

# The mark is an environment variable, so that it outlasts a double fork.
MARK = "JUPYTER_GPUMEM_KERNEL"


def mark_of(pid: int) -> str:
    """Return the mark of a process's descendants. It has the start time, since pids are reused."""
    if sys.platform == "linux":
        return f"{pid}:{procfs.stat(pid, procfs.Stat.START_TIME)}"
    import psutil

    return f"{pid}:{psutil.Process(pid).create_time():.0f}"


@contextlib.contextmanager
def marking_descendants() -> Iterator[None]:
    inherited = os.environ.get(MARK)
    os.environ[MARK] = mark_of(os.getpid())
    yield
    os.environ.pop(MARK, None)
    if inherited:
        os.environ[MARK] = inherited


@functools.cache
def environment_at_start() -> dict[str, str]:
    """Return the environment that this process was started with.

    Windows shows only the current environment, so a session calls this as soon as it starts.
    """
    environment = _read_environment()
    if environment:
        return environment
    return dict(os.environ)


def _read_environment() -> dict[str, str]:
    if sys.platform != "linux":
        import psutil

        from . import processes

        return processes.environment(psutil.Process())
    try:
        block = Path("/proc/self/environ").read_bytes()
    except OSError:
        return {}
    environment = {}
    for entry in os.fsdecode(block).split("\0"):
        if not entry:  # The list ends here. After `setproctitle`, garbage may follow.
            break
        name, equals, value = entry.partition("=")
        if name and equals:
            environment[name] = value
    return environment
