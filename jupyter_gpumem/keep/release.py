"""`release`: end this process and its workers, which is the only way to free the CUDA context.

The process does not exit normally, so what open files have buffered is written out here.
"""

import contextlib
import ctypes
import io
import os
import stat
import sys
import threading
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NoReturn

import psutil

from ..holders.roots import RootProvider
from ..interpreter import collector
from ..machine import lineage, nvml_thread, processes, terminate
from ..machine.nvml import Reading
from ..results.actions import DetachedJob, Release
from ..tracking import own_account
from .pickling import handles

# These classes, given by module, finish a valid file only as they are closed.
_ARCHIVES = {"zipfile": "ZipFile", "tarfile": "TarFile"}
_COMPRESSED_FILES = {"gzip": "GzipFile", "bz2": "BZ2File", "lzma": "LZMAFile"}
_SECONDS_FOR_FILES = 20  # A stuck thread may hold a file's lock for ever.


def plan(roots: RootProvider, dry_run: bool) -> Release:
    reading = nvml_thread.read(timeout=0.5)
    family = lineage.family(psutil.Process())
    descendants = tuple(process.pid for process in family.attached)
    names = []
    for name in roots.variable_names():
        if type(roots.namespace.get(name)) is not ModuleType:
            names.append(name)
    return Release(
        os.getpid(),
        dry_run,
        _gpu_bytes(reading, descendants),
        descendants,
        tuple(names),
        detached=detached_jobs(family, os.getpid()),
    )


def _gpu_bytes(reading: Reading, descendants: tuple[int, ...]) -> int | None:
    """Add up what this process and its descendants have, or return None if any is unknown."""
    amounts: list[int | None] = []
    for device in own_account.devices(reading):
        amounts += [device.allocated, device.cached, device.overhead]
    for gpu in reading.cards:
        if gpu.processes:
            amounts += [gpu.processes.get(pid, 0) for pid in descendants]
    total = 0
    for amount in amounts:
        if amount is None:
            return None
        total += amount
    return total


def detached_jobs(family: lineage.Family, kernel_pid: int) -> tuple[DetachedJob, ...]:
    jobs = []
    for process in family.detached:
        description = processes.describe(process)
        command = description.command or description.name
        jobs.append(DetachedJob(process.pid, command, lineage.is_in_group(process, kernel_pid)))
    return tuple(jobs)


def exit_now(roots: RootProvider) -> NoReturn:
    try:
        flush_files(roots)
        _close_files(roots)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        terminate.end_descendants(psutil.Process())
    finally:
        os._exit(0)  # A clean shutdown can hang on a stuck thread or CUDA call.


def flush_files(roots: RootProvider) -> None:
    """Flush Python's files, C's files, and libraries' writers such as an HDF5 file."""
    values = _values(roots)
    writers = [value for value in values if handles.needs_flushing(value)]
    objects = collector.tracked_objects() + values

    def flush() -> None:
        _call_on_all(_writable_files_on_disk(objects), "flush")
        _call_on_all(writers, "flush")
        if sys.platform != "win32":
            ctypes.CDLL(None).fflush(None)

    _run_with_a_time_limit(flush)


def _close_files(roots: RootProvider) -> None:
    """Close the files that are valid only once they are closed, from the outermost layer."""
    values = _values(roots)
    writers = [value for value in values if handles.needs_closing(value)]
    objects = collector.tracked_objects() + values

    def close() -> None:
        _call_on_all(writers, "close")
        _call_on_all(_instances(objects, _imported_classes(_ARCHIVES)), "close")
        _call_on_all(_instances(objects, _imported_classes(_COMPRESSED_FILES)), "close")
        _call_on_all(_writable_files_on_disk(objects), "flush")

    _run_with_a_time_limit(close)


def _values(roots: RootProvider) -> list[Any]:
    """Return the variables' values, which the collector's list lacks after `gc.freeze`."""
    return [roots.namespace.get(name) for name in roots.variable_names()]


def _writable_files_on_disk(objects: list[Any]) -> list[Any]:
    """Pipes and sockets are left out, because flushing one can wait for ever."""
    files = []
    for file in _instances(objects, (io.TextIOBase, io.BufferedIOBase)):
        with contextlib.suppress(Exception):
            if file.writable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                files.append(file)
    return files


def _imported_classes(class_names: dict[str, str]) -> tuple[type, ...]:
    classes = []
    for module, name in class_names.items():
        if module in sys.modules:
            classes.append(getattr(sys.modules[module], name))
    return tuple(classes)


def _instances(objects: list[Any], bases: tuple[type, ...]) -> list[Any]:
    # There are millions of objects and few classes, so each class is tested only once.
    classes = {id(cls): cls for cls in map(type, objects)}
    wanted = set()
    for key, cls in classes.items():
        # An abstract base cannot look up a class that has no hash.
        with contextlib.suppress(TypeError):
            if issubclass(cls, bases):
                wanted.add(key)
    return [value for value in objects if id(type(value)) in wanted]


def _call_on_all(files: Iterable[Any], method: str) -> None:
    for file in files:
        with contextlib.suppress(Exception):  # One file's failure must not cost the others.
            getattr(file, method)()


def _run_with_a_time_limit(work: Callable[[], None]) -> None:
    thread = threading.Thread(target=work, name="gpumem-flush", daemon=True)
    thread.start()
    thread.join(_SECONDS_FOR_FILES)
