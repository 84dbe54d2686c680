"""The mark by which this process's descendants are known, wherever they go."""

import contextlib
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
