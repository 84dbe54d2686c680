"""The sidebar's one reply: the cards, everyone on them, and the kernel that it is looking at."""

import time
from typing import Any

from ...machine.driver_users import DriverUsers
from ...results import as_json
from ...results.accounts import Resident
from .. import state_file
from .accounts import accounts
from .gpu_watch import CardWatch
from .kernels import KernelInfo

_FROM_THE_STATE = ("pid", "notice", "warning", "holders", "revision", "diagnosis", "has_kept")
_UNLISTED = "NVML does not list this kernel by its pid, as in a container"


def overview(
    cards: CardWatch, kernels: dict[str, KernelInfo], current: str | None
) -> dict[str, Any]:
    kernel, residents = kernels.get(current or ""), cards.residents
    owners = [(each, owner_of(each, kernels)) for each in residents.processes]
    own = [each for each, owner in owners if kernel and owner is kernel]
    why_unknown = _why_unknown(kernel, own, cards) if kernel else None
    found = accounts(cards.reading, kernel, own[0].pid if own else None)
    for card in found:
        card["timeline"] = _timeline(cards, card["uuid"])
        if why_unknown == _UNLISTED and kernel and not kernel.state and card["other_processes"]:
            card["unattributed"] += card["other_processes"]  # one of them may be this kernel
            card["other_processes"] = card["overhead"] = None
    return {
        "problem": cards.reading.problem,
        "notes": residents.notes,
        "cards": found,
        "processes": [_process(each, owner, kernels) for each, owner in owners],
        "kernels": [_summary(each) for each in kernels.values()],
        "kernel": kernel and _kernel(kernel, own, why_unknown),
    }


def _timeline(cards: CardWatch, uuid: str | None) -> list[tuple[float, int]]:
    now = time.monotonic()
    return [(round(now - at, 1), used) for at, used in cards.timelines.get(uuid or "", ())]


def owner_of(resident: Resident, kernels: dict[str, KernelInfo]) -> KernelInfo | None:
    """By its pid or, behind a wrapper script, by the connection file on its command line."""
    if resident.local_pid is None:
        return None
    for kernel in kernels.values():
        names_its_file = resident.kind == "kernel" and kernel.id in (resident.command or "")
        if kernel.pid == resident.local_pid or names_its_file:
            return kernel
    return None


def _why_unknown(kernel: KernelInfo, own: list[Resident], cards: CardWatch) -> str | None:
    """None if the kernel's memory is known, which may be as none."""
    if own:
        has_no_size = any(each.bytes is None for each in own)
        return "NVML gives no sizes for processes here" if has_no_size else None
    if cards.residents.notes:
        return cards.residents.notes[0]
    if kernel.state and any(use["has_context"] or use["reserved"] for use in kernel.state["uses"]):
        return _UNLISTED
    has_strangers = any(p.local_pid is None and not p.kept_by for p in cards.residents.processes)
    is_blind = has_strangers or not cards.residents.processes
    is_in_use = any((c.total or 0) - (c.free or 0) > (c.driver or 0) for c in cards.reading.cards)
    if is_blind and is_in_use and kernel.pid and DriverUsers().includes(kernel.pid) is not False:
        return _UNLISTED
    return None


def _process(
    resident: Resident, kernel: KernelInfo | None, kernels: dict[str, KernelInfo]
) -> dict[str, Any]:
    starters = (k.id for k in kernels.values() if k.pid and k.pid == resident.started_by)
    entry = {**as_json(resident), "kernel": None, "started_by_kernel": next(starters, None)}
    if kernel:
        entry |= {"kind": "kernel", "notebook": kernel.path, "kernel": _summary(kernel)}
    return entry


def _summary(kernel: KernelInfo) -> dict[str, Any]:
    state = kernel.state or {}
    return {
        **{key: getattr(kernel, key) for key in ("id", "busy", "closed", "idle_seconds", "path")},
        "process": kernel.launched,
        "reserved": sum(use["reserved"] or 0 for use in state.get("uses", ())),
        "parked": state.get("parked", 0),
        "requests": state.get("requests", []),
    }


def _kernel(kernel: KernelInfo, own: list[Resident], why_unknown: str | None) -> dict[str, Any]:
    state = kernel.state or {}
    without_state = "unloaded" if kernel.pid else "remote"
    return {
        **_summary(kernel),
        "status": "loaded" if state else without_state,
        "bytes": None if why_unknown else sum(each.bytes or 0 for each in own),
        "why_unknown": why_unknown,
        "is_newer": (state.get("version") or 0) > state_file.VERSION,
        "cells": state.get("cells", []),
        **{key: state.get(key) for key in _FROM_THE_STATE},
    }
