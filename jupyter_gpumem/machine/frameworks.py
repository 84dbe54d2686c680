"""Other frameworks in this process, which keep GPU memory that PyTorch cannot use."""

import os
import sys
from typing import NamedTuple


class _Framework(NamedTuple):
    name: str
    remedy: str
    tamed_by: tuple[tuple[str, str], ...] = ()  # settings that stop it from preallocating


_FRAMEWORKS = {
    "tensorflow": _Framework(
        "TensorFlow",
        "takes nearly the whole card at its first use: set `TF_FORCE_GPU_ALLOW_GROWTH=true` first",
        (("TF_FORCE_GPU_ALLOW_GROWTH", "true"),),
    ),
    "jax": _Framework(
        "JAX",
        "takes 75% of the card at its first use: set `XLA_PYTHON_CLIENT_PREALLOCATE=false` first",
        (
            ("XLA_PYTHON_CLIENT_PREALLOCATE", "false"),
            ("XLA_PYTHON_CLIENT_ALLOCATOR", "platform"),
            ("JAX_PLATFORMS", "cpu"),
        ),
    ),
    "cupy": _Framework(
        "CuPy",
        "has a cache of its own: `cupy.get_default_memory_pool().free_all_blocks()` empties it",
    ),
}


def imported() -> list[str]:
    return [each.name for module, each in _FRAMEWORKS.items() if module in sys.modules]


def greedy() -> list[str]:
    """A sentence for each imported framework that has not been told to hold back."""
    return [
        f"{each.name} is imported here, and {each.remedy}."
        for module, each in _FRAMEWORKS.items()
        if module in sys.modules
        and not any(os.environ.get(name, "").lower() == value for name, value in each.tamed_by)
    ]
