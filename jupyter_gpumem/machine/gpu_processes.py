"""Who is on the cards: kernels, orphans and other processes."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace

import psutil

from ..results.accounts import Resident, Residents
from . import driver_users, lineage, processes
from .driver_users import DriverUsers
from .nvml import Card, Reading

_OUT_OF_SIGHT = "not visible from here: in another container, or known by the host's pid"


def identify(reading: Reading, aliases: Mapping[int, int] | None = None) -> Residents:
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
    if absent := listed - local.keys():
        unlisted = [each for each in users.mine() if each.pid not in listed]
        keepers = _keepers({pid for pid in absent if not processes.find(pid)}, unlisted, listed)
        # An entry with no process, and a process with no entry: these are the host's pids, and
        # any that match one here do so by chance.
        is_doubtful = absent - keepers.keys() and not users.can_vouch
        if is_doubtful and any(not driver_users.is_fork(p.pid) for p in unlisted):
            local = {}
    if aliases:
        local = {pid: found for pid, here in aliases.items() if (found := processes.find(here))}
    residents = []
    for card in reading.cards:
        for pid, size in (card.processes or {}).items():
            entry = Resident(pid, card.uuid, card.number, size)
            entry = _identified(entry, local.get(pid), keepers.get(pid))
            if _is_the_desktops(entry, card):
                entry = replace(entry, note="the desktop's", _is_the_desktops=True)
            residents.append(entry)
    residents.sort(key=lambda each: (each.nvml_index, -(each.bytes or 0), each.pid))
    problems = [reading.problem, *(card.problem for card in reading.cards)]
    return Residents(tuple(residents), tuple(dict.fromkeys(each for each in problems if each)))


def _is_the_desktops(entry: Resident, card: Card) -> bool:
    """Browsers and remote desktops compute too, and a simulator in Python draws too."""
    is_in_sight = entry.local_pid is not None
    is_of_a_notebook = entry.kind != "other" or entry.started_by
    if entry.pid not in card.drawing or not is_in_sight or is_of_a_notebook:
        return False
    program = entry.command or entry.name or ""  # a script's name is its own, and not Python's
    return entry.pid not in card.computing or not program.lower().startswith("python")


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
    if keepers:
        entry = replace(entry, kind="orphan", kept_by=tuple(sorted(each.pid for each in keepers)))
    else:
        entry = replace(entry, kind="kernel" if who.is_kernel else "other", local_pid=process.pid)
        if not who.is_kernel or driver_users.is_fork(process.pid):
            entry = replace(entry, started_by=lineage.kernel_above(process))
    return replace(
        entry,
        notebook=who.notebook,
        name=who.name,
        command=who.command,
        user=who.user,
        mine=who.mine,
        started=who.started,
    )
