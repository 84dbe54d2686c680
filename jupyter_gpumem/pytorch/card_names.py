"""A card's name, from the number that PyTorch knows it by."""

from ..machine import nvml
from ..results.accounts import label
from . import allocator


def card_name(index: int) -> str:
    """It asks neither the driver nor NVML."""
    devices = allocator.devices()
    return label(nvml.number_of(devices[index].uuid) if index < len(devices) else None, index)
