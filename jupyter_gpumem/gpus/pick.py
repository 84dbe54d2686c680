"""Choose the GPUs with the most free memory, and write CUDA_VISIBLE_DEVICES for them."""

import os

from ..errors import GpumemError
from ..machine import mask, nvml_thread
from ..machine.mask import MASK
from ..machine.nvml import Card
from ..pytorch import cuda_driver
from ..results.actions import Picked, PickedCard
from . import messages

# This maps each mask that we have set to the user's own, so that a second `pick` can choose anew.
_users_mask_behind: dict[str, str | None] = {}


def pick(count: int, apply: bool) -> Picked:
    if count < 1:
        raise GpumemError(messages.PICK_AT_LEAST_ONE)
    if apply and cuda_driver.has_started():
        raise GpumemError(messages.TOO_LATE_TO_PICK)
    reading = nvml_thread.read(with_processes=False)
    if reading.problem:
        raise GpumemError(messages.cannot_compare(reading.problem))

    current_mask = os.environ.get(MASK)
    users_mask = _users_mask_behind.get(current_mask or "", current_mask)
    chosen = _freest(reading.cards, count, users_mask)
    new_mask = mask.text_for(chosen, reading.cards)
    if apply:
        os.environ[MASK] = new_mask
        _users_mask_behind[new_mask] = users_mask
    picked = [PickedCard(card.number, card.uuid, card.name, card.free or 0) for card in chosen]
    return Picked(new_mask, tuple(picked), apply)


def _freest(cards: tuple[Card, ...], count: int, users_mask: str | None) -> list[Card]:
    allowed = _allowed_by(users_mask, cards)
    readable = [card for card in allowed if card.free is not None]
    if len(readable) < count:
        problem = next((card.problem for card in allowed if card.problem), None)
        raise GpumemError(messages.too_few_gpus(count, len(readable), problem, users_mask))
    chosen = sorted(readable, key=lambda card: -(card.free or 0))[:count]
    if count > 1 and any(card.is_mig for card in chosen):
        raise GpumemError(messages.ONLY_ONE_MIG_INSTANCE)
    return chosen


def _allowed_by(users_mask: str | None, cards: tuple[Card, ...]) -> list[Card]:
    """Stay within a mask that is already there, because a scheduler may have set it."""
    if users_mask is None:
        return list(cards)
    visible = mask.parse(users_mask, cards)
    if visible.by_number and len(visible.cards) < len(cards) and not mask.orders_agree(cards):
        raise GpumemError(messages.ambiguous_mask(users_mask))
    return visible.cards
