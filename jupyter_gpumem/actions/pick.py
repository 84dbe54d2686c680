"""Choose the freest cards, by UUID, since CUDA and NVML number them differently."""

import os

from ..errors import GpumemError
from ..pytorch import cuda_driver
from ..results.actions import Picked, PickedCard
from ..system import mask, nvml_thread
from ..system.mask import MASK
from ..system.nvml import Card
from ..units import counted

_replaced: dict[str, str | None] = {}  # for each mask that we set, the one that the user had


def pick(count: int, apply: bool) -> Picked:
    if count < 1:
        raise GpumemError("The number of cards must be at least 1.")
    if apply and cuda_driver.has_started():
        raise GpumemError(
            "It is too late: CUDA has started in this process (torch.cuda.is_available() is "
            "enough), and its cards are fixed. Restart the kernel and pick first."
        )
    reading = nvml_thread.read(with_processes=False)
    if reading.problem:
        raise GpumemError(f"Cannot compare the cards: {reading.problem}.")
    current = os.environ.get(MASK)
    given = _replaced.get(current or "", current)
    allowed = _allowed(reading.cards, given)
    cards = [PickedCard(c.number, c.uuid, c.name, c.free) for c in allowed if c.free is not None]
    if len(cards) < count:
        reasons = [card.problem for card in allowed if card.problem]
        if given is not None:
            reasons.append(f"{MASK} is {given!r}")
        asked = f"Asked for {counted(count, 'card')}, with {len(cards)} to choose from"
        raise GpumemError(": ".join([asked, *reasons[:1]]) + ".")
    chosen = tuple(sorted(cards, key=lambda card: -card.free)[:count])
    value = ",".join(card.uuid for card in chosen)
    if apply:
        os.environ[MASK], _replaced[value] = value, given
    return Picked(value, chosen, apply)


def _allowed(cards: tuple[Card, ...], given: str | None) -> list[Card]:
    """Stay within a mask that is already there: a scheduler may have set it."""
    if given is None:
        return list(cards)
    parsed = mask.parse(given, cards)
    if parsed.by_number and len(parsed.cards) < len(cards) and not mask.orders_agree(cards):
        raise GpumemError(
            f"{MASK}={given!r} numbers cards in CUDA's order, which may not be NVML's. "
            "Unset it, or set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )
    return parsed.cards
