"""Where each card's memory is. The known parts always sum to the card's size."""

from collections.abc import Sequence
from typing import NamedTuple

from ..results.accounts import DeviceAccount
from .nvml import Card, Reading

_SPILLED = (
    "PyTorch holds more than the card's size: the rest is in host RAM, and slow until it goes"
)


class Use(NamedTuple):
    """What PyTorch says of one card that it sees."""

    number: int  # CUDA's
    uuid: str | None
    name: str
    total: int
    allocated: int | None
    reserved: int | None
    has_context: bool | None


def balance(
    reading: Reading, uses: Sequence[Use], own_pid: int | None
) -> tuple[DeviceAccount, ...]:
    """One account for each card that NVML or PyTorch knows. `own_pid` is NVML's number for us."""
    seen = [reading.card(use.uuid) for use in uses]
    accounts = [_balance_card(card, use, own_pid) for card, use in zip(seen, uses, strict=True)]
    accounts += [_balance_card(card, None, own_pid) for card in reading.cards if card not in seen]
    return tuple(accounts)


def _balance_card(card: Card | None, use: Use | None, own_pid: int | None) -> DeviceAccount:
    known = card or use
    assert known is not None
    allocated, reserved = (use.allocated, use.reserved) if use else (0, 0)
    cached = None if allocated is None or reserved is None else reserved - allocated
    overhead, others, note = _split_processes(card, use, own_pid)
    total = card.total if card else None
    if total is None and use:
        total = use.total
    free, driver = (card.free, card.driver) if card else (None, None)

    def rest() -> int | None:
        parts = (allocated, cached, overhead, others, driver, free)
        return None if total is None else total - sum(part or 0 for part in parts)

    # NVML and the allocator are read a moment apart, and Windows can overcommit a card.
    if (rest() or 0) < 0:
        overhead, others, note = None, None, "the figures changed while they were read"
    if (rest() or 0) < 0:
        free = driver = None
    if (rest() or 0) < 0:
        total, note = None, _SPILLED
    return DeviceAccount(
        index=use.number if use else None,
        nvml_index=card.number if card else None,
        uuid=known.uuid,
        name=known.name,
        total=total,
        allocated=allocated,
        cached=cached,
        overhead=overhead,
        other_processes=others,
        driver=driver,
        unattributed=rest(),
        free=free,
        notes=tuple(each for each in (card and card.problem, note) if each),
    )


def _split_processes(
    card: Card | None, use: Use | None, own_pid: int | None
) -> tuple[int | None, int | None, str | None]:
    """This process's overhead, the other processes' bytes, and why either is unknown."""
    on_card = use is not None and (use.has_context is not False or bool(use.reserved))
    no_overhead = None if on_card else 0  # unknown, unless there is no context
    if card is None or card.processes is None:
        return no_overhead, None, None
    listed = card.processes
    if None in listed.values():
        note = "NVML gives no sizes for processes here, as on Windows and WSL2"
        return None if own_pid in listed else no_overhead, None, note
    used = (card.total or 0) - (card.free or 0) - (card.driver or 0)
    if not listed and used > 0 and card.driver is not None:
        return no_overhead, None, "NVML lists no processes here"
    everyone = sum(size or 0 for size in listed.values())
    if own_pid is not None and own_pid in listed:
        own = listed[own_pid] or 0
        reserved = use.reserved if use else 0
        overhead = own - reserved if reserved is not None and own >= reserved else None
        return overhead, everyone - own, None
    if on_card:
        return None, None, "NVML does not list this process by its pid, as in a container"
    return 0, everyone, None
