"""Tell where the allocator's settings come from, and which of them are in force."""

import os

from ..machine.torch_build import installed_build
from . import runtime

CUDA = "PYTORCH_CUDA_ALLOC_CONF"
HIP = "PYTORCH_HIP_ALLOC_CONF"
GENERAL = "PYTORCH_ALLOC_CONF"
# PyTorch reads the first of these that exists, even if it is empty, and none of the rest.
VARIABLES = (CUDA, HIP, GENERAL)

_EXPANDABLE = "expandable_segments:True"


def variables_set() -> list[str]:
    return [name for name in VARIABLES if name in os.environ]


def in_force() -> str | None:
    """Return the settings that PyTorch parsed last, or None if it cannot be asked."""
    torch = runtime.started()  # Asking before CUDA starts would fix the settings too early.
    if not torch or not hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        return None
    return str(torch._C._accelerator_getAllocatorSettings())


def setting_to_expand_segments() -> str:
    build = installed_build()
    if build and build.hip and CUDA not in os.environ:
        return f"`{HIP}={_EXPANDABLE}`"
    return f"`{CUDA}={_EXPANDABLE}`"


def code_to_expand_segments() -> str | None:
    """Return the call, without its `torch.`, that turns expandable segments on in this process.

    That call resets all other settings, so it is not offered to a user who has any.
    """
    if variables_set() or in_force():
        return None
    if hasattr(runtime.loaded()._C, "_accelerator_setAllocatorSettings"):
        return f'_C._accelerator_setAllocatorSettings("{_EXPANDABLE}")'
    return f'cuda.memory._set_allocator_settings("{_EXPANDABLE}")'
