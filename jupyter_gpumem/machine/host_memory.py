"""Measure how much CPU RAM this process uses, and how much more it may take."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..interpreter.collector import first_use


class Room(NamedTuple):
    """How many more bytes this process may take, and a phrase that names the limit."""

    bytes: int
    limit: str


class _CgroupLayout(NamedTuple):
    """Where one version of cgroups keeps its memory figures."""

    subfolder: str
    limit_files: tuple[str, ...]
    usage_file: str
    cache_statistics: tuple[str, ...]  # Linux drops these caches before it kills a process.


_CGROUP_V1 = _CgroupLayout(
    subfolder="memory",
    limit_files=("memory.limit_in_bytes",),
    usage_file="memory.usage_in_bytes",
    cache_statistics=("total_inactive_file", "total_active_file"),
)
_CGROUP_V2 = _CgroupLayout(
    subfolder="",
    limit_files=("memory.max", "memory.high"),
    usage_file="memory.current",
    cache_statistics=("inactive_file", "active_file"),
)


def used() -> int | None:
    """Return this process's resident memory, or None if it cannot be read."""
    if sys.platform == "linux":
        return _used_on_linux()
    with first_use():
        import psutil

    try:
        return psutil.Process().memory_info().rss
    except (psutil.Error, OSError):
        return None


def _used_on_linux() -> int | None:
    """Read /proc directly. This runs twice in every cell, and psutil is several times slower."""
    try:
        descriptor = os.open("/proc/self/statm", os.O_RDONLY)
        try:
            resident_pages = int(os.read(descriptor, 256).split()[1])
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return resident_pages * os.sysconf("SC_PAGE_SIZE")


def available() -> Room:
    """Return the room under the tightest limit. Past a cgroup's limit, Linux kills the process."""
    with first_use():
        import psutil

    rooms = [Room(psutil.virtual_memory().available, "on this machine")]
    if sys.platform == "linux":
        rooms += cgroup_rooms(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
        process = psutil.Process()
        memory = process.memory_info()
        for name, taken in (("RLIMIT_AS", memory.vms), ("RLIMIT_DATA", memory.data)):
            limit, _ = process.rlimit(getattr(psutil, name))
            if limit != psutil.RLIM_INFINITY:
                rooms.append(Room(max(0, limit - taken), f"under this process's {name}"))
    return min(rooms)


def cgroup_rooms(membership: Path, mount: Path) -> Iterator[Room]:
    """Yield the room under each memory limit of the process's cgroups and their ancestors."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            layout = _CGROUP_V2
        elif "memory" in controllers.split(","):
            layout = _CGROUP_V1
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        # A container sees its own cgroup at the top of the mount, whatever the cgroup's path.
        for ancestor in (group, *group.parents):
            yield from _rooms_in(mount / layout.subfolder / ancestor, layout)


def _rooms_in(folder: Path, layout: _CgroupLayout) -> Iterator[Room]:
    taken = int(_read(folder / layout.usage_file) or 0)
    for line in _read(folder / "memory.stat").splitlines():
        statistic, value = line.split()
        if statistic in layout.cache_statistics:
            taken -= int(value)
    for file in layout.limit_files:
        limit = _read(folder / file)
        if limit.isdigit():
            yield Room(max(0, int(limit) - taken), "under the cgroup's memory limit")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except OSError:
        return ""
