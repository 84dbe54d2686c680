"""Identify the processes that NVML lists: kernels, orphans and others.

An orphan is a dead process whose GPU memory is still in use, because its forks have the driver
open. Those forks are its keepers.
"""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import psutil

from ..results.accounts import Resident, Residents
from . import driver_users, lineage, processes, procfs
from .driver_users import DriverUsers
from .nvml import Card, Reading

_NOT_VISIBLE = "not visible from here: in another container, or listed under a different pid"
_DESKTOP = "part of the desktop"

# Both of these are keyed by the pid that NVML lists.
_LocalProcesses = dict[int, psutil.Process]
_Keepers = dict[int, list[psutil.Process]]


def identify(reading: Reading, aliases: Mapping[int, int] | None = None) -> Residents:
    """Describe each process on each GPU, with the largest first.

    `aliases` maps NVML's pid to the local pid, for processes that have found their own entry.
    """
    local, keepers = _match_by_pid(reading.pids)
    if aliases:
        renumbered = {listed: pid for listed, pid in aliases.items() if listed != pid}
        if renumbered:  # NVML's pids are not the local ones, so any match by pid was by chance.
            local = _match_by_alias(renumbered)

    residents = []
    for gpu in reading.cards:
        for pid, size in (gpu.processes or {}).items():
            entry = Resident(pid, gpu.uuid, gpu.number, size)
            if pid in keepers:
                entry = _as_orphan(entry, keepers[pid])
            elif pid in local:
                entry = _as_live_process(entry, local[pid])
            else:
                entry = replace(entry, note=_NOT_VISIBLE)
            if _belongs_to_the_desktop(entry, gpu):
                entry = replace(entry, note=_DESKTOP, _is_the_desktops=True)
            residents.append(entry)
    residents.sort(key=lambda entry: (entry.nvml_index, -(entry.bytes or 0), entry.pid))
    return Residents(tuple(residents), _problems(reading))


def _problems(reading: Reading) -> tuple[str, ...]:
    problems = []
    for problem in (reading.problem, *(gpu.problem for gpu in reading.cards)):
        if problem and problem not in problems:
            problems.append(problem)
    return tuple(problems)


def _match_by_pid(listed: set[int]) -> tuple[_LocalProcesses, _Keepers]:
    users = DriverUsers()
    local = {}
    dead = set()
    for pid in listed:
        process = processes.find(pid)
        if process is None:
            dead.add(pid)
        elif users.includes(pid) is not False:
            local[pid] = process
    unmatched = listed - local.keys()
    if not unmatched:
        return local, {}

    unlisted = [process for process in users.mine() if process.pid not in listed]
    keepers = _find_keepers(dead, unlisted, listed)
    has_unexplained_entry = bool(unmatched - keepers.keys())
    if has_unexplained_entry and not users.is_conclusive:
        for process in unlisted:
            if not driver_users.is_fork(process.pid):
                # There is an entry with no process, and a process with no entry. So NVML lists
                # the pids of the container's host, and any match with a local pid is by chance.
                return {}, keepers
    return local, keepers


def _match_by_alias(aliases: Mapping[int, int]) -> _LocalProcesses:
    local = {}
    for listed_pid, local_pid in aliases.items():
        process = processes.find(local_pid)
        if process:
            local[listed_pid] = process
    return local


def _find_keepers(dead: set[int], unlisted: list[psutil.Process], listed: set[int]) -> _Keepers:
    """For each dead process, find the forks that it left behind with the driver open."""
    keepers: _Keepers = {}
    unlinked = []
    for process in unlisted:
        if not _has_outlived_its_parent(process, listed):
            continue
        dead_leaders = dead.intersection(lineage.leaders_of(process.pid) or ())
        if dead_leaders:
            keepers.setdefault(max(dead_leaders), []).append(process)
        else:
            unlinked.append(process)

    unexplained = dead - keepers.keys()
    if len(_families(unlinked)) > len(unexplained):
        unlinked = _add_siblings(keepers, unlinked)
    if procfs.sees_host_pids():  # In a container, the pid may be that of a live process outside.
        keepers |= _match_by_elimination(unexplained, _families(unlinked))
    return keepers


def _add_siblings(keepers: _Keepers, unlinked: list[psutil.Process]) -> list[psutil.Process]:
    """Add each fork to the keepers that have its command line, and return the other forks."""
    others = []
    for fork in unlinked:
        command = processes.arguments(fork)
        matches = [forks for forks in keepers.values() if processes.arguments(forks[0]) == command]
        if len(matches) == 1:
            matches[0].append(fork)
        else:
            others.append(fork)
    return others


def _families(forks: list[psutil.Process]) -> list[list[psutil.Process]]:
    """Siblings share a process group or, if they have left it, a command line."""
    by_group = defaultdict(list)
    by_command = defaultdict(list)
    for fork in sorted(forks, key=lambda fork: fork.pid):
        by_group[lineage.leaders_of(fork.pid)].append(fork)
        by_command[tuple(processes.arguments(fork))].append(fork)
    return min(list(by_group.values()), list(by_command.values()), key=len)


def _match_by_elimination(dead: set[int], families: list[list[psutil.Process]]) -> _Keepers:
    """Give a family to a dead process if no other can be its parent, which has the lower pid."""
    if len(families) != len(dead):
        return {}
    keepers: _Keepers = {}
    for family in families:
        candidates = dead - keepers.keys()
        if len(candidates) > 1:
            candidates = {pid for pid in candidates if pid < family[0].pid}
        if len(candidates) == 1:
            keepers[candidates.pop()] = family
    return keepers


def _has_outlived_its_parent(process: psutil.Process, listed: set[int]) -> bool:
    """Whether this is a fork whose original has died, leaving at most other forks above it."""
    with contextlib.suppress(psutil.Error):
        program = process.exe()
        for ancestor in (process, *process.parents()):
            if not processes.is_mine(ancestor) or _program(ancestor) != program:
                return True
            if ancestor.pid in listed or not driver_users.is_fork(ancestor.pid):
                return False
    return False


def _program(process: psutil.Process) -> str | None:
    try:
        return process.exe()
    except psutil.Error:
        return None


def _as_orphan(entry: Resident, keepers: list[psutil.Process]) -> Resident:
    """Describe a dead process by its oldest keeper, which runs the same program."""
    oldest = min(keepers, key=lambda keeper: (processes.describe(keeper).started, keeper.pid))
    pids = sorted(keeper.pid for keeper in keepers)
    entry = replace(entry, kind="orphan", kept_by=tuple(pids))
    return _with_description(entry, processes.describe(oldest))


def _as_live_process(entry: Resident, process: psutil.Process) -> Resident:
    description = processes.describe(process)
    entry = replace(entry, local_pid=process.pid)
    if description.is_kernel:
        entry = replace(entry, kind="kernel")
    if not description.is_kernel or driver_users.is_fork(process.pid):
        entry = replace(entry, started_by=lineage.kernel_above(process))
    return _with_description(entry, description)


def _with_description(entry: Resident, description: processes.Description) -> Resident:
    return replace(
        entry,
        notebook=description.notebook,
        name=description.name,
        command=description.command,
        user=description.user,
        mine=description.mine,
        started=description.started,
    )


def _belongs_to_the_desktop(entry: Resident, gpu: Card) -> bool:
    if entry.pid not in gpu.graphics_pids or entry.local_pid is None:
        return False
    if entry.kind != "other" or entry.started_by:  # It belongs to a notebook.
        return False
    if entry.pid not in gpu.compute_pids:
        return True
    # Browsers and remote desktops both draw and compute, but so does a simulator in Python.
    # The command is the better evidence, since a script's process can be named after the script.
    program = entry.command or entry.name or ""
    return not program.lower().startswith("python")
