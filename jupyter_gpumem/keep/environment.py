"""The working folder and the environment variables that the user has changed."""

import contextlib
import os
import platform
import re
from collections.abc import Mapping, Sequence

from ..machine import own_process
from ..machine.mask import MASK, ORDER
from ..pytorch import allocator, cuda_driver
from ..units import listed
from .archive import Index

Changes = dict[str, str | None]  # None stands for a variable that was removed.

_OF_THE_ONE_PROCESS = ("JPY_", own_process.MARK)


def to_keep(cells: Sequence[str]) -> Changes:
    """Libraries note there how to reach helpers that end with this process, under its pid."""
    names_this_process = re.compile(rf"(?<!\d){os.getpid()}(?!\d)")
    found: Changes = {}
    for name, value in _changes().items():
        if not names_this_process.search(value or "") or any(name in cell for cell in cells):
            found[name] = value
    return found


def _changes() -> Changes:
    at_start = own_process.environment_at_start()
    found: Changes = {}
    for name in sorted(at_start.keys() | os.environ.keys()):
        value = os.environ.get(name)
        if value != at_start.get(name) and not name.startswith(_OF_THE_ONE_PROCESS):
            found[name] = value
    if mask_in_force() != os.environ.get(MASK):
        found.pop(MASK, None)
    return found


def mask_in_force() -> str | None:
    """One that was set after CUDA had started would hide the GPU that was really used."""
    if cuda_driver.start.seen:
        return cuda_driver.start.mask
    mask, devices = os.environ.get(MASK), allocator.devices()
    if mask is not None and devices and len(devices) != len(mask.split(",")):
        return own_process.environment_at_start().get(MASK)
    return mask


def working_folder() -> str:
    """Empty if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


class Environment:
    """Puts back what was kept. What this process has changed itself stays, unless `replace`."""

    def __init__(self, replace: bool, undo: contextlib.ExitStack) -> None:
        self._replace, self._undo = replace, undo
        self.notes: list[str] = []

    def enter_folder(self, kept: str, started_in: str) -> None:
        present = working_folder()
        if kept in ("", present):
            return
        if not os.path.isdir(kept):
            self.notes.append(f"The working folder was `{kept}`, which no longer exists.")
        elif present != started_in and not self._replace:
            self.notes.append(
                f"The working folder was `{kept}`. It stays `{present}`, as you set it."
            )
        else:
            os.chdir(kept)
            self._undo.callback(os.chdir, present or kept)
            self.notes.append(f"The working folder is `{kept}` again.")

    def set_variables(self, kept: Changes, index: Index) -> None:
        changed_here = _changes()
        left = []
        for name, value in _with_the_mask(kept, index).items():
            if os.environ.get(name) == value:
                continue
            if name in changed_here and not self._replace:
                left.append(f"`{name}`")
                continue
            self._undo.callback(_set, name, os.environ.get(name))
            _set(name, value)
            if name in (MASK, ORDER) and value is not None:
                self.notes.append(f"Set `{name}={value}`, as it was.")
        if left:
            self.notes.append(
                f"Environment variables that stay as you set them here: {listed(left, 10)}."
            )


def _with_the_mask(kept: Mapping[str, str | None], index: Index) -> Changes:
    """The mask numbers the GPUs of one machine, and counts only until CUDA starts."""
    if index.host != platform.node() or cuda_driver.has_started():
        return {name: value for name, value in kept.items() if name not in (MASK, ORDER)}
    inherited: Changes = {}
    for name, value in ((ORDER, index.order), (MASK, index.mask)):
        if value is not None and MASK not in os.environ and name not in os.environ:
            inherited[name] = value
    return {**inherited, **kept}


def _set(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
