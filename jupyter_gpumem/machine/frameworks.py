"""Notice other frameworks in this process, which keep GPU memory that PyTorch cannot use."""

import os
import sys
from typing import NamedTuple


class _Framework(NamedTuple):
    module: str
    name: str
    advice: str
    on_demand_settings: dict[str, str]  # Any one of these stops it from preallocating.

    def allocates_on_demand(self) -> bool:
        for variable, value in self.on_demand_settings.items():
            if os.environ.get(variable, "").lower() == value:
                return True
        return False


_FRAMEWORKS = (
    _Framework(
        "tensorflow",
        "TensorFlow",
        "takes nearly all GPU memory when it is first used. "
        "Set `TF_FORCE_GPU_ALLOW_GROWTH=true` before importing it",
        {"TF_FORCE_GPU_ALLOW_GROWTH": "true"},
    ),
    _Framework(
        "jax",
        "JAX",
        "takes 75% of GPU memory when it is first used. "
        "Set `XLA_PYTHON_CLIENT_PREALLOCATE=false` before importing it",
        {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
            "JAX_PLATFORMS": "cpu",
        },
    ),
    _Framework(
        "cupy",
        "CuPy",
        "keeps its own cache of GPU memory. "
        "Empty it with `cupy.get_default_memory_pool().free_all_blocks()`",
        {},
    ),
)


def imported() -> list[str]:
    return [framework.name for framework in _FRAMEWORKS if framework.module in sys.modules]


def greedy() -> list[str]:
    """Return advice for each imported framework that may take more GPU memory than it needs."""
    advice = []
    for framework in _FRAMEWORKS:
        if framework.module in sys.modules and not framework.allocates_on_demand():
            advice.append(f"{framework.name} is imported here, and {framework.advice}.")
    return advice
