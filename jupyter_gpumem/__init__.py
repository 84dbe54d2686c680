"""See what holds your notebook's GPU memory, and get it back: `%load_ext jupyter_gpumem`.

The names in `__all__` are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from .api import (
    account,
    cells,
    clean,
    compact,
    detach,
    doctor,
    explain,
    free,
    kill,
    offload,
    pick,
    processes,
    quiet,
    release,
    why,
    widget,
)
from .errors import GpumemError

if TYPE_CHECKING:
    from .recipes.accumulation import micro_batches
    from .recipes.balanced import BalancedDataParallel
    from .recipes.fitting import fit_batch

__version__ = "0.1.0"
__all__ = [
    "BalancedDataParallel",
    "GpumemError",
    "account",
    "cells",
    "clean",
    "compact",
    "detach",
    "doctor",
    "explain",
    "fit_batch",
    "free",
    "kill",
    "micro_batches",
    "offload",
    "pick",
    "processes",
    "quiet",
    "release",
    "why",
    "widget",
]

# These import PyTorch, so they load only when asked for.
_RECIPES = {
    "BalancedDataParallel": "balanced",
    "fit_batch": "fitting",
    "micro_batches": "accumulation",
}


def __getattr__(name: str) -> Any:
    if name not in _RECIPES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".recipes.{_RECIPES[name]}", __name__), name)


def load_ipython_extension(shell: Any) -> None:
    from .kernel import extension

    extension.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from .kernel import extension

    extension.unload(shell)


def _panel(request: str) -> Any:
    """The sidebar's way into a kernel. Sidebars of other versions call it too."""
    from .kernel import panel

    return panel.answer(request)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": "jupyter_gpumem.server"}]
