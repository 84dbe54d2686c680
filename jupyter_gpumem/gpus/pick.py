"""Choose the freest cards, and write the mask for them."""

import os

from ..errors import GpumemError
from ..machine import mask, nvml_thread
from ..machine.mask import MASK
from ..machine.nvml import Card
from ..pytorch import cuda_driver
from ..results.actions import Picked, PickedCard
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
    cards = [card for card in allowed if card.free is not None]
    if len(cards) < count:
        reasons = [card.problem for card in allowed if card.problem]
        if given is not None:
            reasons.append(f"{MASK} is {given!r}")
        asked = f"Asked for {counted(count, 'card')}, with {len(cards)} to choose from"
        raise GpumemError(": ".join([asked, *reasons[:1]]) + ".")
    chosen = sorted(cards, key=lambda card: -(card.free or 0))[:count]
    if count > 1 and any(card.is_mig for card in chosen):
        raise GpumemError("These are MIG instances, and a process can use only one. Pick 1.")
    value = mask.text_for(chosen, reading.cards)
    if apply:
        os.environ[MASK], _replaced[value] = value, given
    picked = (PickedCard(card.number, card.uuid, card.name, card.free or 0) for card in chosen)
    return Picked(value, tuple(picked), apply)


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
