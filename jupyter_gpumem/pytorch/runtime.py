"""Reach PyTorch without importing it or starting CUDA."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from ..machine.torch_build import installed_build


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


def missing() -> str | None:
    """Why no GPU tensors can be seen here, if none can."""
    build = installed_build()
    if build is None:
        return "PyTorch is not installed here"
    if build.xpu:
        return f"PyTorch {build.version} is for Intel's GPUs, whose allocator is not supported"
    return None if build.cuda or build.hip else f"PyTorch {build.version} is a CPU build"


class ImportWatch:
    """Calls back once, as `import torch` ends, so that the rest of that same cell is covered."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        if loaded():
            callback()
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        for finder in sys.meta_path:
            if finder is self or not hasattr(finder, "find_spec"):
                continue
            if spec := finder.find_spec(name, path, target):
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
        # A new list, since another thread may be going through this one.
        sys.meta_path = [each for each in sys.meta_path if each is not self]
