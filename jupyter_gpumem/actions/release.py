"""End this process and all that it started: the only way to free the context."""

import contextlib
import os
import sys
from types import ModuleType
from typing import NoReturn

import psutil

from ..heap.roots import RootProvider
from ..results.actions import Release
from ..system import lineage, nvml_thread
from ..tracking import own_account
from . import terminate


def plan(roots: RootProvider, dry_run: bool) -> Release:
    descendants = tuple(each.pid for each in lineage.descendants(psutil.Process()))
    reading = nvml_thread.read(timeout=0.5)
    parts: list[int | None] = []
    for device in own_account.devices(reading):
        parts += [device.allocated, device.cached, device.overhead]
    for card in reading.cards:
        parts += [(card.processes or {}).get(pid, 0) for pid in descendants]
    total = None if None in parts else sum(part or 0 for part in parts)
    names = [n for n in roots.variable_names() if type(roots.namespace.get(n)) is not ModuleType]
    return Release(os.getpid(), dry_run, total, descendants, tuple(names))


def exit_now() -> NoReturn:
    try:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        terminate.end_descendants(psutil.Process())
    finally:
        os._exit(0)  # a clean shutdown can hang on a stuck thread or CUDA call
