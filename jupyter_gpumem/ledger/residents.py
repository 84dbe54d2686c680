"""Who is on the cards: kernels, orphans and other processes."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import psutil

from ..probes import driver_users, lineage, processes
from ..probes.driver_users import DriverUsers
from ..probes.nvml import Reading

_OUT_OF_SIGHT = "not visible from here: in another container, or known by the host's pid"


@dataclass(frozen=True)
class Resident:
    pid: int  # as NVML gives it
    uuid: str
    nvml_index: int
    bytes: int | None
    kind: Literal["kernel", "orphan", "other"] = "other"
    notebook: str | None = None
    local_pid: int | None = None  # None where the pid could not be shown to be a process here
    name: str | None = None
    command: str | None = None
    user: str | None = None
    mine: bool = False
    started: float | None = None  # of an orphan: when its oldest keeper did
    kept_by: tuple[int, ...] = ()
    note: str | None = None


@dataclass(frozen=True)
class Residents:
    processes: tuple[Resident, ...]
    notes: tuple[str, ...] = ()


def census(reading: Reading, aliases: Mapping[int, int] | None = None) -> Residents:
    """`aliases` maps NVML's pid to the local one, for processes that have found their entry."""
    aliases = {listed: local for listed, local in (aliases or {}).items() if listed != local}
    listed = {pid for card in reading.cards for pid in card.processes or ()}
    users = DriverUsers()
    local = {
        pid: process
        for pid in listed
        if (process := processes.find(pid)) and users.includes(pid) is not False
    }
    keepers: dict[int, list[psutil.Process]] = {}
    if ghosts := listed - local.keys():
        unlisted = [each for each in users.mine() if each.pid not in listed]
        keepers = _keepers({pid for pid in ghosts if not processes.find(pid)}, unlisted, listed)
        # An entry with no process, and a process with no entry: these are the host's pids, and
        # any that match one here do so by chance.
        is_doubtful = ghosts - keepers.keys() and not users.can_vouch
        if is_doubtful and any(not driver_users.is_fork(p.pid) for p in unlisted):
            local = {}
    if aliases:
        local = {pid: found for pid, here in aliases.items() if (found := processes.find(here))}
    residents = [
        _identified(Resident(pid, card.uuid, card.number, n), local.get(pid), keepers.get(pid))
        for card in reading.cards
        for pid, n in (card.processes or {}).items()
    ]
    residents.sort(key=lambda each: (each.nvml_index, -(each.bytes or 0), each.pid))
    problems = [reading.problem, *(card.problem for card in reading.cards)]
    return Residents(tuple(residents), tuple(dict.fromkeys(filter(None, problems))))


def _keepers(
    dead: set[int], unlisted: list[psutil.Process], listed: set[int]
) -> dict[int, list[psutil.Process]]:
    """For each dead process, the forks that it left behind with the driver open."""
    stranded = [each for each in unlisted if _has_outlived_its_parent(each, listed)]
    found: dict[int, list[psutil.Process]] = {}
    unlinked = []
    for fork in stranded:
        if leaders := dead.intersection(lineage.session_and_group(fork.pid)):
            found.setdefault(max(leaders), []).append(fork)
        else:
            unlinked.append(fork)
    # With one dead process left they can only be its forks, unless its pid is the host's.
    left = dead - found.keys()
    families = {lineage.session_and_group(fork.pid) for fork in unlinked}
    if len(families) == len(left) == 1 and driver_users.sees_host_pids():
        found[left.pop()] = unlinked
    return found


def _has_outlived_its_parent(process: psutil.Process, listed: set[int]) -> bool:
    """Whether no original is left above this fork, only other forks of the same program."""
    with contextlib.suppress(psutil.Error):
        program = process.exe()
        for each in (process, *process.parents()):
            if not processes.is_mine(each) or _program(each) != program:
                return True
            if each.pid in listed or not driver_users.is_fork(each.pid):
                return False
    return False


def _program(process: psutil.Process) -> str | None:
    try:
        return process.exe()
    except psutil.Error:
        return None


def _identified(
    entry: Resident, process: psutil.Process | None, keepers: list[psutil.Process] | None
) -> Resident:
    if keepers:
        process = min(keepers, key=lambda each: (processes.describe(each).started, each.pid))
    if process is None:
        return replace(entry, note=_OUT_OF_SIGHT)
    who = processes.describe(process)
    return replace(
        entry,
        kind="orphan" if keepers else "kernel" if who.is_kernel else "other",
        notebook=who.notebook,
        local_pid=None if keepers else process.pid,
        name=who.name,
        command=who.command,
        user=who.user,
        mine=who.mine,
        started=who.started,
        kept_by=tuple(sorted(each.pid for each in keepers or ())),
    )
