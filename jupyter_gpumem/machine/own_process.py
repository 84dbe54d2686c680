"""This process's environment: as it began, and the mark by which its descendants are known."""

import contextlib
import functools
import os
from collections.abc import Iterator

import psutil

from . import processes

MARK = "JUPYTER_GPUMEM_KERNEL"  # in the environment, so that it outlasts a double fork


def mark_of(process: psutil.Process) -> str:
    return f"{process.pid}:{process.create_time():.0f}"


@functools.cache
def environment_at_start() -> dict[str, str]:
    """Windows shows only the present one, so a session asks as it starts."""
    return processes.environment(psutil.Process()) or dict(os.environ)


@contextlib.contextmanager
def marking_descendants() -> Iterator[None]:
    inherited = os.environ.get(MARK)
    os.environ[MARK] = mark_of(psutil.Process())
    yield
    os.environ.pop(MARK, None)
    if inherited:
        os.environ[MARK] = inherited
