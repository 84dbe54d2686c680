"""Name a GPU for the user, given the index that PyTorch knows it by."""

from ..machine import nvml
from ..results.accounts import label
from . import allocator


def card_name(index: int) -> str:
    """Use only what is known already, so that a hung driver cannot delay a message."""
    devices = allocator.devices()
    if index >= len(devices):
        return label(None, index)
    return label(nvml.number_of(devices[index].uuid), index)
