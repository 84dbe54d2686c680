"""How much RAM this process uses, and how much more it may take."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

# Each version of cgroups has its own folder, files for limits and usage, and prefix of totals.
_CGROUP_V1 = ("memory", ["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_")
_CGROUP_V2 = ("", ["memory.max", "memory.high"], "memory.current", "")
_RECLAIMABLE = ("inactive_file", "active_file")  # Linux drops both before it kills anything.


class Room(NamedTuple):
    """Bytes that may still be taken, and the limit that sets this figure."""

    bytes: int
    limit: str


def used() -> int | None:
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


def available() -> Room:
    """The tightest limit. Past a cgroup's, the process is killed without an error."""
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
    """The room under each memory limit of the process's cgroups and of their ancestors."""
    for line in _read(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        subfolder, limits, usage, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        group = PurePosixPath(path.lstrip("/"))
        # A container sees its own cgroup at the top of the mount, whatever its path.
        for ancestor in (group, *group.parents):
            folder = mount / subfolder / ancestor
            statistics = dict(each.split() for each in _read(folder / "memory.stat").splitlines())
            cache = sum(int(statistics.get(prefix + name, 0)) for name in _RECLAIMABLE)
            taken = int(_read(folder / usage) or 0) - cache
            for name in limits:
                if (limit := _read(folder / name)).isdigit():
                    yield Room(max(0, int(limit) - taken), "under the cgroup's memory limit")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8").strip()
    except OSError:
        return ""
