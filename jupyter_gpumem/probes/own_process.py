"""This process: its RAM, and the mark that its descendants inherit."""

import contextlib
import functools
import os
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


@functools.lru_cache(maxsize=1)
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def host_memory() -> int | None:
    try:
        return _process(os.getpid()).memory_info().rss
    except (psutil.Error, OSError):
        return None
