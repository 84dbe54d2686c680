"""Where the allocator's settings come from, and which are in force."""

import os

from ..machine.torch_build import installed_build
from . import runtime

# PyTorch reads the first of these that exists, even if it is empty, and none of the rest.
VARIABLES = CUDA, HIP, GENERAL = (
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_HIP_ALLOC_CONF",
    "PYTORCH_ALLOC_CONF",
)
_EXPANDABLE = "expandable_segments:True"


def variables_set() -> list[str]:
    return [name for name in VARIABLES if name in os.environ]


def in_force() -> str | None:
    """The text that was parsed last. Asking before CUDA starts would fix the settings early."""
    torch = runtime.started()
    get = getattr(torch._C, "_accelerator_getAllocatorSettings", None) if torch else None
    return str(get()) if get else None


def setting_to_expand_segments() -> str:
    build = installed_build()
    return f"`{HIP if build and build.hip and CUDA not in os.environ else CUDA}={_EXPANDABLE}`"


def code_to_expand_segments() -> str | None:
    """The call, after `torch.`, that turns them on in a running process. It resets the other
    settings, so there is none if the user has any."""
    if variables_set() or in_force():
        return None
    if hasattr(runtime.loaded()._C, "_accelerator_setAllocatorSettings"):
        return f'_C._accelerator_setAllocatorSettings("{_EXPANDABLE}")'
    return f'cuda.memory._set_allocator_settings("{_EXPANDABLE}")'
