"""Reach PyTorch without importing it or starting CUDA."""

import importlib.machinery
import importlib.util
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple


class Build(NamedTuple):
    version: str
    cuda: str | None
    hip: str | None


def loaded() -> Any:
    """The `torch` module if the user has imported it, else None."""
    return sys.modules.get("torch") if "torch._C" in sys.modules else None


def started() -> Any:
    """The `torch` module once it has started CUDA, else None. Nothing may be read before."""
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return loaded() if is_initialized and is_initialized() else None


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Run `callback` as PyTorch starts CUDA, or now if it has."""
    sys.modules["torch.cuda"]._lazy_call(callback)


def installed_build() -> Build | None:
    """Which PyTorch is installed, from the text of its version file."""
    try:
        spec = importlib.util.find_spec("torch")
    except (ImportError, ValueError):
        return None
    if spec is None or spec.origin is None:
        return None
    try:
        text = Path(spec.origin).with_name("version.py").read_text(encoding="utf-8")
    except OSError:
        return Build("unknown", "unknown", None)
    values = dict(re.findall(r"^(\w+)[^=\n]*= *['\"]([^'\"]+)", text, re.MULTILINE))
    return Build(values.get("__version__", "unknown"), values.get("cuda"), values.get("hip"))


class ImportWatch:
    """Calls back once, during `import torch`, so that the rest of that same cell is covered.

    It sits on `sys.meta_path` only to hear of imports, and never finds a module.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback: Callable[[], None] | None = callback
        if not self._fire_if_ready():
            sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.startswith("torch."):
            self._fire_if_ready()
        return None

    def _fire_if_ready(self) -> bool:
        if self._callback and hasattr(sys.modules.get("torch.cuda"), "empty_cache"):
            callback, self._callback = self._callback, None
            callback()
        return self._callback is None

    def remove(self) -> None:
        self._callback = None
        if self in sys.meta_path:
            sys.meta_path.remove(self)
