"""This process: its RAM, and the mark that its descendants inherit."""

import contextlib
import os
import sys
from collections.abc import Iterator

import psutil

MARK = "JUPYTER_GPUMEM_KERNEL"  # in the environment, so that it outlasts a double fork


def mark_of(process: psutil.Process) -> str:
    return f"{process.pid}:{process.create_time():.0f}"


@contextlib.contextmanager
def marking_descendants() -> Iterator[None]:
    inherited = os.environ.get(MARK)
    os.environ[MARK] = mark_of(psutil.Process())
    yield
    os.environ.pop(MARK, None)
    if inherited:
        os.environ[MARK] = inherited


def host_memory() -> int | None:
    try:
        if sys.platform != "linux":
            return psutil.Process().memory_info().rss
        # This runs twice in every cell, and psutil takes several times as long.
        handle = os.open("/proc/self/statm", os.O_RDONLY)
        try:
            return int(os.read(handle, 256).split()[1]) * os.sysconf("SC_PAGE_SIZE")
        finally:
            os.close(handle)
    except (psutil.Error, OSError):
        return None
