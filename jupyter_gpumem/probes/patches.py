"""Replace functions of `torch._C`, in a way that can be undone."""

from collections.abc import Callable
from typing import Any

from . import pytorch


class Patch:
    """Routes `owner.name(*args)` through `around(function, *args)` until it is removed."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner, self._name = owner, name
        self.function = getattr(owner, name)
        self._around: Callable[..., Any] | None = around
        setattr(owner, name, self)

    def __call__(self, *args: Any) -> Any:
        return self._around(self.function, *args) if self._around else self.function(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def remove(self) -> None:
        # If someone has wrapped us since, stay in their chain and pass calls through.
        self._around = None
        if getattr(self._owner, self._name) is self:
            setattr(self._owner, self._name, self.function)


class Patches:
    """Patches on those of some functions of `torch._C` that this PyTorch has."""

    def __init__(self, arounds: dict[str, Callable[..., Any]]) -> None:
        self._arounds = arounds
        self._installed: list[Patch] = []

    @property
    def are_installed(self) -> bool:
        return bool(self._installed)

    def install(self) -> None:
        native = pytorch.loaded()._C
        self._installed = self._installed or [
            Patch(native, name, around)
            for name, around in self._arounds.items()
            if hasattr(native, name)
        ]

    def remove(self) -> None:
        while self._installed:
            self._installed.pop().remove()


def original(function: Any) -> Any:
    while isinstance(function, Patch):
        function = function.function
    return function
