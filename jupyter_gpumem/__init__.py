"""See what holds your notebook's GPU memory, and get it back: `%load_ext jupyter_gpumem`.

The names in `__all__` are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any, NoReturn

from .errors import GpumemError
from .interpreter.collector import first_use

if TYPE_CHECKING:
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
        spill,
        watch,
        why,
    )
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
    "spill",
    "watch",
    "why",
    "widget",
]

# Importing one of these modules imports PyTorch.
_RECIPES = {
    "BalancedDataParallel": "recipes.balanced",
    "fit_batch": "recipes.fitting",
    "micro_batches": "recipes.accumulation",
}


def __getattr__(name: str) -> Any:
    """Import a public function when it is first used."""
    if name in _RECIPES:
        return _recipe(name)
    if name in __all__:
        return getattr(_import("api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _import(module: str) -> Any:
    with first_use():
        return importlib.import_module(f".{module}", __name__)


def _recipe(name: str) -> Any:
    """Without PyTorch it is the call that fails, so that `import *` still works."""
    try:
        return getattr(_import(_RECIPES[name]), name)
    except ImportError as error:
        problem = f"{name} needs PyTorch, which cannot be imported: {error}"

    def unavailable(*args: object, **kwargs: object) -> NoReturn:
        raise GpumemError(problem)

    return unavailable


def widget() -> Any:
    """An ipywidget with this notebook's memory, and buttons that get it back."""
    frontend = _extension().loaded().frontend
    return _import("frontends.ipython.widget").MemoryWidget(frontend).box


def _extension() -> Any:
    return _import("frontends.ipython.extension")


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
