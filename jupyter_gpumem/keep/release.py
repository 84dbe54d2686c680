"""End this process and those that belong to it: the only way to free the context."""

import contextlib
import os
import sys
from types import ModuleType
from typing import Any, NoReturn

import psutil

from ..holders.roots import RootProvider
from ..interpreter import collector
from ..machine import lineage, nvml_thread, processes, terminate
from ..results.actions import DetachedJob, Release
from ..tracking import own_account
from . import handles, open_files


def plan(roots: RootProvider, dry_run: bool) -> Release:
    reading = nvml_thread.read(timeout=0.5)
    family = lineage.family(psutil.Process())
    descendants = tuple(process.pid for process in family.attached)
    parts: list[int | None] = []
    for device in own_account.devices(reading):
        parts += [device.allocated, device.cached, device.overhead]
    for card in reading.cards:
        parts += [(card.processes or {}).get(pid, 0) for pid in descendants]
    total = None if None in parts else sum(part or 0 for part in parts)
    names = [n for n in roots.variable_names() if type(roots.namespace.get(n)) is not ModuleType]
    jobs = detached_jobs(family, os.getpid())
    return Release(os.getpid(), dry_run, total, descendants, tuple(names), detached=jobs)


def detached_jobs(family: lineage.Family, kernel_pid: int) -> tuple[DetachedJob, ...]:
    jobs = []
    for process in family.detached:
        description = processes.describe(process)
        command = description.command or description.name
        jobs.append(DetachedJob(process.pid, command, lineage.is_in_group(process, kernel_pid)))
    return tuple(jobs)


def flush_files(roots: RootProvider) -> None:
    values = _values(roots)
    writers = [value for value in values if handles.is_writer(value)]
    open_files.flush(collector.tracked_objects() + values, writers)


def exit_now(roots: RootProvider) -> NoReturn:
    try:
        flush_files(roots)
        values = _values(roots)
        writers = [value for value in values if handles.is_finished_by_closing(value)]
        open_files.finish(collector.tracked_objects() + values, writers)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        terminate.end_descendants(psutil.Process())
    finally:
        os._exit(0)  # A clean shutdown can hang on a stuck thread or CUDA call.


def _values(roots: RootProvider) -> list[Any]:
    """The collector's list lacks what `gc.freeze` has hidden."""
    return [roots.namespace.get(name) for name in roots.variable_names()]
