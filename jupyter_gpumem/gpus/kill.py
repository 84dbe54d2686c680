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
from . import messages

# These are in seconds.
_TIME_TO_SAVE_WORK = 2.0
_TIME_FOR_THE_DRIVER_TO_CLEAN_UP = 3.0
_START_TIME_TOLERANCE = 0.005


def kill(
    pid: int,
    wording: Wording,
    dry_run: bool = False,
    started: float | None = None,
    aliases: Mapping[int, int] | None = None,
    read: Callable[[], Reading] = nvml_thread.read,
) -> Killed:
    """With `started`, refuse unless it is still the process that the user was shown."""
    listing = gpu_processes.identify(read(), aliases)
    # A process has one entry for each GPU that it uses.
    entries = [entry for entry in listing.processes if entry.pid == pid]
    if pid == os.getpid() or any(entry.local_pid == os.getpid() for entry in entries):
        raise GpumemError(messages.is_this_process(pid, wording))
    if not entries:
        raise GpumemError(messages.is_not_listed(pid, listing.notes))
    entry = entries[0]
    _check_that_it_may_be_ended(entry)
    targets = _processes_to_end(entry, started)

    freed = _total_size(entries)
    if not dry_run:
        survivors = terminate.end(targets, _TIME_TO_SAVE_WORK)
        if survivors:
            raise GpumemError(messages.did_not_end(survivors[0].pid))

        def is_unlisted() -> bool:
            return not any(pid in (card.processes or ()) for card in read().cards)

        if not terminate.wait_until(is_unlisted, _TIME_FOR_THE_DRIVER_TO_CLEAN_UP):
            freed = 0
    ended = tuple(target.pid for target in targets)
    return Killed(pid, dry_run, ended, freed, entry.notebook or entry.name)


def _total_size(entries: list[Resident]) -> int | None:
    total = 0
    for entry in entries:
        if entry.bytes is None:
            return None
        total += entry.bytes
    return total


def _check_that_it_may_be_ended(entry: Resident) -> None:
    if not entry.kept_by and entry.local_pid != entry.pid:
        raise GpumemError(messages.may_be_elsewhere(entry.pid))
    if not entry.mine:
        raise GpumemError(messages.is_someone_elses(entry))
    if entry._is_the_desktops:
        raise GpumemError(messages.draws_on_the_screen(entry))


def _processes_to_end(entry: Resident, started: float | None) -> list[psutil.Process]:
    targets = []
    for pid in entry.kept_by or [entry.pid]:
        process = processes.find(pid)
        if process:
            targets.append(process)
    if not targets or not _started_at(targets, entry.started, started):
        raise GpumemError(messages.was_replaced(entry.pid))
    if not entry.kept_by:
        targets += _forks_on_the_gpu(targets[0])

    protected = {psutil.Process(), *psutil.Process().parents()}
    for target in targets:
        if target in protected or processes.is_jupyter_server(target):
            raise GpumemError(messages.is_protected(target.pid))
    return targets


def _started_at(targets: list[psutil.Process], *expected_times: float | None) -> bool:
    """A pid can be reused, so the oldest target must have started at each time that is known."""
    oldest = min(processes.describe(target).started for target in targets)
    return all(
        abs(expected - oldest) <= _START_TIME_TOLERANCE
        for expected in expected_times
        if expected is not None
    )


def _forks_on_the_gpu(parent: psutil.Process) -> list[psutil.Process]:
    """If these outlived their parent, they would keep its GPU memory."""
    users = driver_users.DriverUsers()
    forks = []
    for child in lineage.family(parent).attached:
        if driver_users.is_fork(child.pid) and users.includes(child.pid):
            forks.append(child)
    return forks
