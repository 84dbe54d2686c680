"""The sidebar's one reply: the cards, everyone on them, and the kernel that it is looking at."""

import time
from typing import Any

from .. import state
from ..ledger.account import Use, balance
from ..ledger.residents import Resident
from ..results import as_json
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
    command = resident.command or "" if resident.kind == "kernel" else ""
    return next(
        (k for k in kernels.values() if k.pid == resident.local_pid or k.id in command), None
    )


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
    return {
        "id": kernel.id,
        "status": "loaded" if found else "unloaded" if kernel.pid else "remote",
        "bytes": None if None in sizes or is_unlisted else sum(filter(None, sizes)),
        "reserved": sum(use.reserved or 0 for use in uses),
        "is_newer": (found.get("version") or 0) > state.VERSION,
        "cells": found.get("cells", []),
        **{key: found.get(key) for key in ("pid", "notice", "warning", "holders", "revision")},
    }
