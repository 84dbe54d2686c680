"""The sidebar's one reply: the cards, everyone on them, and the kernel that it is looking at."""

import time
from typing import Any

from ...results import as_json
from ...results.accounts import Resident
from ...tracking.account import Use, balance
from .. import state_file
from .cards import CardWatch
from .kernels import KernelInfo


def overview(
    cards: CardWatch, kernels: dict[str, KernelInfo], current: str | None
) -> dict[str, Any]:
    kernel = kernels.get(current or "")
    owners = [(each, owner_of(each, kernels)) for each in cards.residents.processes]
    own = [each for each, owner in owners if kernel and owner is kernel]
    uses = [Use(**use) for use in kernel.state["uses"]] if kernel and kernel.state else []
    now = time.monotonic()
    return {
        "problem": cards.reading.problem,
        "cards": [
            {
                **as_json(account),
                "timeline": [
                    (round(now - at, 1), used)
                    for at, used in cards.timelines.get(account.uuid or "", ())
                ],
            }
            for account in balance(cards.reading, uses, own[0].pid if own else None)
        ],
        "processes": [_process(each, owner) for each, owner in owners],
        "kernel": kernel and _kernel(kernel, own, uses, is_blind=bool(cards.residents.notes)),
    }


def owner_of(resident: Resident, kernels: dict[str, KernelInfo]) -> KernelInfo | None:
    """By its pid or, behind a wrapper script, by the connection file on its command line."""
    if resident.local_pid is None:
        return None
    for kernel in kernels.values():
        names_its_file = resident.kind == "kernel" and kernel.id in (resident.command or "")
        if kernel.pid == resident.local_pid or names_its_file:
            return kernel
    return None


def _process(resident: Resident, kernel: KernelInfo | None) -> dict[str, Any]:
    entry: dict[str, Any] = {**as_json(resident), "kernel": None}
    if kernel:
        entry["kind"], entry["notebook"] = "kernel", kernel.path
        entry["kernel"] = {
            key: getattr(kernel, key) for key in ("id", "busy", "closed", "idle_seconds")
        }
    return entry


def _kernel(
    kernel: KernelInfo, own: list[Resident], uses: list[Use], is_blind: bool
) -> dict[str, Any]:
    sizes = [each.bytes for each in own]
    is_unlisted = not own and (is_blind or any(use.has_context or use.reserved for use in uses))
    found = kernel.state or {}
    without_state = "unloaded" if kernel.pid else "remote"
    return {
        "id": kernel.id,
        "status": "loaded" if found else without_state,
        "bytes": None if None in sizes or is_unlisted else sum(size or 0 for size in sizes),
        "reserved": sum(use.reserved or 0 for use in uses),
        "is_newer": (found.get("version") or 0) > state_file.VERSION,
        "cells": found.get("cells", []),
        **{key: found.get(key) for key in ("pid", "notice", "warning", "holders", "revision")},
    }
