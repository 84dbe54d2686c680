"""End one of the user's own GPU processes, or the forks that keep a dead one's memory."""

import os
from collections.abc import Callable, Mapping

import psutil

from ..errors import GpumemError
from ..machine import driver_users, gpu_processes, lineage, nvml_thread, processes, terminate
from ..machine.nvml import Reading
from ..results.accounts import Resident
from ..results.actions import Killed
from ..results.fixes import Wording

_GRACE = 2.0  # seconds, for a script to save its work
_DRIVER_CLEANUP = 3.0


def kill(
    pid: int,
    wording: Wording,
    dry_run: bool = False,
    started: float | None = None,
    aliases: Mapping[int, int] | None = None,
    read: Callable[[], Reading] = nvml_thread.read,
) -> Killed:
    """With `started`, refuse unless it is still the process that the user was shown."""
    found = gpu_processes.identify(read(), aliases)
    entries = [each for each in found.processes if each.pid == pid]
    if os.getpid() in (pid, *(each.local_pid for each in entries)):
        release = wording.mention("release").strip("`")
        raise GpumemError(f"Process {pid} is this one: use {release}.")
    if not entries:
        why = f": {found.notes[0]}" if found.notes else ""
        raise GpumemError(f"NVML does not list process {pid} as holding GPU memory{why}.")
    entry = entries[0]
    targets = _targets(entry, started)
    sizes = [each.bytes for each in entries]
    freed = None if None in sizes else sum(size or 0 for size in sizes)
    if not dry_run:
        if survivors := terminate.end(targets, _GRACE):
            raise GpumemError(f"Process {survivors[0].pid} is stuck in the driver and did not end.")

        def is_unlisted() -> bool:
            return not any(pid in (card.processes or ()) for card in read().cards)

        if not terminate.wait_until(is_unlisted, _DRIVER_CLEANUP):
            freed = 0
    ended = tuple(each.pid for each in targets)
    return Killed(pid, dry_run, ended, freed, entry.notebook or entry.name)


def _targets(entry: Resident, started: float | None) -> list[psutil.Process]:
    pid = entry.pid
    if not entry.kept_by and entry.local_pid != pid:
        raise GpumemError(
            f"NVML's pid {pid} may be the host's, or another container's: "
            "no process here can be shown to be it. End it from where it runs."
        )
    if not entry.mine:
        raise GpumemError(f"Process {pid} belongs to {entry.user or 'another user'}, not to you.")
    if entry._is_the_desktops:
        raise GpumemError(
            f"Process {pid} ({entry.name}) draws on the screen, so ending it may end your desktop "
            "session or lose a window's work. Close it from the desktop."
        )
    targets = [found for each in entry.kept_by or [pid] if (found := processes.find(each))]
    oldest = min((processes.describe(each).started for each in targets), default=None)
    expected = [time for time in (entry.started, started) if time is not None]
    if oldest is None or not all(abs(time - oldest) <= 0.005 for time in expected):
        raise GpumemError(f"Process {pid} has ended or been replaced since it was listed.")
    if not entry.kept_by:  # its forks would keep its memory as orphans
        users = driver_users.DriverUsers()
        family = lineage.family(targets[0]).attached
        targets += [p for p in family if driver_users.is_fork(p.pid) and users.includes(p.pid)]
    protected = {psutil.Process(), *psutil.Process().parents()}
    for target in targets:
        if target in protected or processes.is_jupyter_server(target):
            raise GpumemError(f"Process {target.pid} is a Jupyter server, or has started this one.")
    return targets
