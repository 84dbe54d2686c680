"""See what holds your notebook's GPU memory, and get it back: `%load_ext jupyter_gpumem`.

The names in `__all__` are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any, NoReturn

from .api import (
    account,
    cells,
    clean,
    compact,
    detach,
    doctor,
    explain,
    fix,
    free,
    kill,
    offload,
    park,
    pick,
    processes,
    quiet,
    release,
    restore,
    resume,
    watch,
    why,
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
    "fix",
    "free",
    "kill",
    "micro_batches",
    "offload",
    "park",
    "pick",
    "processes",
    "quiet",
    "release",
    "restore",
    "resume",
    "watch",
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
    try:
        return getattr(importlib.import_module(f".recipes.{_RECIPES[name]}", __name__), name)
    except ImportError as error:
        problem = f"{name} needs PyTorch, which cannot be imported: {error}"

    def unavailable(*args: object, **kwargs: object) -> NoReturn:
        raise GpumemError(problem)

    return unavailable  # so that `from jupyter_gpumem import *` works without PyTorch


def widget() -> Any:
    """An ipywidget with this notebook's memory, and buttons that get it back."""
    from .frontends.ipython.widget import MemoryWidget

    return MemoryWidget(_extension().loaded().frontend).box


def _extension() -> Any:
    """Imported late, since the terminal and scripts have no use for IPython."""
    return importlib.import_module(".frontends.ipython.extension", __name__)


def load_ipython_extension(shell: Any) -> None:
    _extension().load(shell)


def unload_ipython_extension(shell: Any) -> None:
    _extension().unload(shell)


def _before_statement(key: int) -> None:
    """A cell that parks or resumes calls this before each of its later statements."""
    _extension().before_statement(key)


def _panel(request: str, *arguments: str) -> Any:
    """The sidebar's way into a kernel. Sidebars of other versions call it too."""
    return _extension().loaded().frontend.panel.answer(request, *arguments)


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": "jupyter_gpumem.frontends.server"}]
