"""Reach PyTorch without importing it or starting CUDA."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from ..machine.torch_build import installed_build


def loaded() -> Any:
    """Return the `torch` module, or None if the user has not imported it."""
    if "torch._C" not in sys.modules:
        return None
    return sys.modules.get("torch")


def started() -> Any:
    """Return the `torch` module, or None until it has started CUDA. We must never start it."""
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    if is_initialized and is_initialized():
        return loaded()
    return None


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Run `callback` as PyTorch starts CUDA, or now if it has."""
    sys.modules["torch.cuda"]._lazy_call(callback)


def missing() -> str | None:
    """Return a clause that says why no GPU tensors can be seen here, or None if they can."""
    build = installed_build()
    if build is None:
        return "PyTorch is not installed here"
    if build.xpu:
        return f"PyTorch {build.version} is built for Intel's GPUs, which are not supported"
    if not build.cuda and not build.hip:
        return f"PyTorch {build.version} is a CPU build"
    return None


class ImportWatch:
    """Calls back once, as `import torch` ends, so that the rest of that same cell is covered."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        if loaded():
            callback()
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Let the usual finders find `torch`, and follow the loader that they return."""
        if name != "torch":
            return None
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec:
                if hasattr(spec.loader, "__dict__"):
                    self._follow(spec.loader)
                return spec
        return None

    def _follow(self, loader: Any) -> None:
        run = loader.exec_module

        def run_and_tell(module: Any) -> None:
            run(module)
            if module.__name__ == "torch" and self in sys.meta_path:
                loader.exec_module = run
                self.remove()
                self._callback()

        loader.exec_module = run_and_tell

    def remove(self) -> None:
        # Make a new list, since another thread may be looping over the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
