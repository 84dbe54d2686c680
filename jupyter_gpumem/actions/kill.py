"""End one of the user's own GPU processes, or the forks that keep a dead one's memory."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import psutil

from ..errors import GpumemError
from ..ledger.residents import Resident, census
from ..probes import driver_users, lineage, nvml_thread, processes
from ..probes.nvml import Reading
from . import ending

_GRACE = 2.0  # seconds, for a script to save its work
_DRIVER_CLEANUP = 3.0


@dataclass(frozen=True)
class Killed:
    pid: int
    dry_run: bool
    ended: tuple[int, ...]
    freed: int | None
    name: str | None


def kill(
    pid: int,
    dry_run: bool = False,
    started: float | None = None,
    aliases: Mapping[int, int] | None = None,
    read: Callable[[], Reading] = nvml_thread.read,
) -> Killed:
    """With `started`, refuse unless it is still the process that the user was shown."""
    found = census(read(), aliases)
    entries = [each for each in found.processes if each.pid == pid]
    if not entries:
        why = f": {found.notes[0]}" if found.notes else ""
        raise GpumemError(f"NVML does not list process {pid} as holding GPU memory{why}.")
    entry = entries[0]
    targets = _targets(entry, started)
    sizes = [each.bytes for each in entries]
    freed = None if None in sizes else sum(filter(None, sizes))
    if not dry_run:
        if survivors := ending.end(targets, _GRACE):
            raise GpumemError(f"Process {survivors[0].pid} is stuck in the driver and did not end.")

        def is_unlisted() -> bool:
            return not any(pid in (card.processes or ()) for card in read().cards)

        freed = freed if ending.wait_until(is_unlisted, _DRIVER_CLEANUP) else 0
    ended = tuple(each.pid for each in targets)
    return Killed(pid, dry_run, ended, freed, entry.notebook or entry.name)


def _targets(entry: Resident, started: float | None) -> list[psutil.Process]:
    pid = entry.pid
    if entry.local_pid == os.getpid():
        raise GpumemError(f"Process {pid} is this one. In a kernel, use %gpumem release.")
    if not entry.kept_by and entry.local_pid != pid:
        raise GpumemError(
            f"NVML's pid {pid} may be the host's, or another container's: "
            "no process here can be shown to be it. End it from where it runs."
        )
    if not entry.mine:
        raise GpumemError(f"Process {pid} belongs to {entry.user or 'another user'}, not to you.")
    targets = [p for p in map(processes.find, entry.kept_by or [pid]) if p is not None]
    oldest = min((processes.describe(each).started for each in targets), default=None)
    if oldest is None or any(
        t is not None and abs(t - oldest) > 0.005 for t in (entry.started, started)
    ):
        raise GpumemError(f"Process {pid} has ended or been replaced since it was listed.")
    if not entry.kept_by:  # its forks would keep its memory as orphans
        users = driver_users.DriverUsers()
        family = lineage.descendants(targets[0])
        targets += [p for p in family if driver_users.is_fork(p.pid) and users.includes(p.pid)]
    protected = {psutil.Process(), *psutil.Process().parents()}
    for target in targets:
        if target in protected or processes.is_jupyter_server(target):
            raise GpumemError(f"Process {target.pid} is a Jupyter server, or has started this one.")
    return targets
