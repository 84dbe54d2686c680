"""Find the GPUs of a kept file in this process, which may number them otherwise."""

import contextlib
import importlib

import msgspec

from ..pytorch import allocator
from .archive import Index, Storage


def start_cuda(index: Index) -> None:
    """Only then are the GPUs known. It opens no context."""
    if any(
        record.card is not None or record.offloaded_from is not None for record in index.storages
    ):
        with contextlib.suppress(ImportError, RuntimeError, AssertionError):  # Each tensor says so.
            importlib.import_module("torch").cuda.init()


def new_numbers(index: Index) -> dict[int, int]:
    """For each GPU that is here under another number."""
    here = {device.uuid: number for number, device in enumerate(allocator.devices())}
    found = {}
    for number, uuid in enumerate(index.gpus):
        if uuid and here.get(uuid, number) != number:
            found[number] = here[uuid]
    return found


def renumbered(records: list[Storage], numbers: dict[int, int]) -> list[Storage]:
    def new(card: int | None) -> int | None:
        return None if card is None else numbers.get(card, card)

    return [
        msgspec.structs.replace(
            record, card=new(record.card), offloaded_from=new(record.offloaded_from)
        )
        for record in records
    ]


def remarks(index: Index, numbers: dict[int, int]) -> list[str]:
    here = [device.uuid for device in allocator.devices()]
    found = []
    for card in sorted({record.card for record in index.storages if record.card is not None}):
        if card in numbers:
            found.append(
                f"The GPU that was `cuda:{card}` is `cuda:{numbers[card]}` now, and its tensors "
                "are back on it. Change that number where your code has it as text."
            )
        elif card < min(len(index.gpus), len(here)) and index.gpus[card] != here[card]:
            found.append(
                f"`cuda:{card}` is another GPU than before, since that one is not visible."
            )
    return found
