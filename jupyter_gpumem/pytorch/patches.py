"""Replace functions of PyTorch in a way that can be undone."""

import functools
import types
from collections.abc import Callable
from typing import Any


class Patch:
    """Routes `owner.name(...)` through `around(function, ...)` until it is removed."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self.function = getattr(owner, name)
        functools.update_wrapper(self, self.function, updated=())
        self._owner = owner
        self._name = name
        self._is_inherited = name not in vars(owner)
        self._around: Callable[..., Any] | None = around
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            return self.function(*args, **kwargs)
        return self._around(self.function, *args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Bind like a method, if the patch is on a class."""
        if instance is None or not isinstance(self._owner, type):
            return self
        return types.MethodType(self, instance)

    def __reduce__(self) -> str:
        """Make `copy` and `pickle` go by name, as they do for the function."""
        return str(self.function.__qualname__)

    def remove(self) -> None:
        # If someone has wrapped us since, stay in their chain and pass calls through.
        self._around = None
        if getattr(self._owner, self._name) is not self:
            return
        if self._is_inherited:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self.function)


class Patches:
    """Several patches that are installed and removed together.

    A function that does not exist is skipped. CPU builds have no `_cuda_*` functions, and older
    versions have no `_accelerator_*` functions.
    """

    def __init__(self, arounds: dict[str, Callable[..., Any]]) -> None:
        self._arounds = arounds
        self._installed: list[Patch] = []

    @property
    def are_installed(self) -> bool:
        return bool(self._installed)

    def install(self, owner: object) -> None:
        if self._installed:
            return
        for name, around in self._arounds.items():
            if hasattr(owner, name):
                self._installed.append(Patch(owner, name, around))

    def remove(self) -> None:
        while self._installed:
            self._installed.pop().remove()


def original(function: Any) -> Any:
    """Return the function under any patches of ours."""
    while isinstance(function, Patch):
        function = function.function
    return function
