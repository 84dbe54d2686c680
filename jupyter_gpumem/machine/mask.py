"""Read CUDA_VISIBLE_DEVICES as the driver does: up to the first entry that is no card."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from .nvml import Card

MASK, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"


class Mask(NamedTuple):
    """The cards that CUDA sees, and the entry at which it stopped reading."""

    cards: list[Card]
    invalid: str | None
    by_number: bool


def parse(text: str, cards: Sequence[Card]) -> Mask:
    chosen: list[Card] = []
    by_number = False
    for word in text.split(","):
        entry = word.strip()
        is_number = entry.isascii() and entry.isdigit() and len(entry) < 5
        if is_number:
            matches = [card for card in cards if card.number == int(entry)][:1]  # of instances
        else:
            is_uuid = entry.startswith(("GPU-", "MIG-"))
            matches = [card for card in cards if is_uuid and card.uuid.startswith(entry)]
        if len(matches) != 1:
            return Mask(chosen, entry or None, by_number)
        if matches[0] in chosen:  # the driver rejects the whole list
            return Mask([], entry, by_number)
        chosen += matches
        by_number |= is_number
    return Mask(chosen, None, by_number)


def orders_agree(cards: Sequence[Card]) -> bool:
    """CUDA puts the fastest card first, and NVML goes by the bus."""
    alike = len({(card.name, card.total) for card in cards}) == 1
    return alike or os.environ.get(ORDER) == "PCI_BUS_ID"


def text_for(chosen: Sequence[Card], cards: Sequence[Card]) -> str:
    """Numbers where they can mean nothing else, since many releases of vLLM reject UUIDs."""
    # CUDA skips a card that it cannot use, and has no numbers for MIG instances.
    if orders_agree(cards) and not any(card.is_mig or card.problem for card in cards):
        return ",".join(str(card.number) for card in chosen)
    return ",".join(card.uuid for card in chosen)
