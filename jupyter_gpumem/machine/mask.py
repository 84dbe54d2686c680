"""Read and write CUDA_VISIBLE_DEVICES, the mask that decides which GPUs a process sees."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from .nvml import Card

MASK = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
_MOST_DIGITS = 4


class Mask(NamedTuple):
    """The GPUs that CUDA sees under a mask."""

    cards: list[Card]
    invalid: str | None  # The driver stopped reading at this entry.
    by_number: bool  # At least one GPU was chosen by its number, and not by its UUID.


def parse(text: str, cards: Sequence[Card]) -> Mask:
    """Read a mask as the driver does: up to the first entry that names no GPU."""
    chosen: list[Card] = []
    by_number = False
    for word in text.split(","):
        entry = word.strip()
        gpu = _gpu_named(entry, cards)
        if gpu is None:
            return Mask(chosen, entry or None, by_number)
        if gpu in chosen:  # The driver rejects the whole list if a GPU is in it twice.
            return Mask([], entry, by_number)
        chosen.append(gpu)
        if _is_number(entry):
            by_number = True
    return Mask(chosen, None, by_number)


def _is_number(entry: str) -> bool:
    return entry.isascii() and entry.isdigit() and len(entry) <= _MOST_DIGITS


def _gpu_named(entry: str, gpus: Sequence[Card]) -> Card | None:
    if _is_number(entry):
        for gpu in gpus:  # MIG instances share their GPU's number, and CUDA takes the first.
            if gpu.number == int(entry):
                return gpu
    elif entry.startswith(("GPU-", "MIG-")):
        matches = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
        if len(matches) == 1:
            return matches[0]
    return None


def orders_agree(cards: Sequence[Card]) -> bool:
    """Whether CUDA numbers the GPUs as NVML does, by bus. By default it puts the fastest first."""
    models = {(gpu.name, gpu.total) for gpu in cards}
    return len(models) == 1 or os.environ.get(ORDER) == "PCI_BUS_ID"


def text_for(chosen: Sequence[Card], cards: Sequence[Card]) -> str:
    """Write a mask. It has numbers where they are unambiguous, because vLLM often rejects UUIDs."""
    # CUDA skips a GPU that it cannot use, and has no numbers for MIG instances.
    has_irregular_gpu = any(gpu.is_mig or gpu.problem for gpu in cards)
    if orders_agree(cards) and not has_irregular_gpu:
        return ",".join(str(gpu.number) for gpu in chosen)
    return ",".join(gpu.uuid for gpu in chosen)
