"""Keep and restore the working folder, `sys.path`, and the user's environment variables."""

import contextlib
import os
import platform
import re
import site
import sys
from collections.abc import Sequence
from pathlib import Path

from ...interpreter.libraries import is_users_module
from ...interpreter.objects import own_attributes
from ...machine import own_process
from ...machine.mask import MASK, ORDER
from ...pytorch import allocator, cuda_driver
from .. import messages
from ..pickling.archive import Index

Changes = dict[str, str | None]  # None stands for a variable that was removed.

_PREFIXES_NEVER_KEPT = ("JPY_", own_process.MARK)  # These variables describe this one process.


def changes_to_keep(cells: Sequence[str]) -> Changes:
    """Return the changed environment variables, but for those that libraries set for this process.

    A library notes there how to reach a helper that ends with this process, often under its pid.
    """
    own_pid = re.compile(rf"(?<!\d){os.getpid()}(?!\d)")
    changes: Changes = {}
    for name, value in _changes_since_the_start().items():
        has_own_pid = value is not None and own_pid.search(value)
        if not has_own_pid or any(name in cell for cell in cells):
            changes[name] = value
    return changes


def _changes_since_the_start() -> Changes:
    at_start = own_process.environment_at_start()
    changes: Changes = {}
    for name in sorted(at_start.keys() | os.environ.keys()):
        value = os.environ.get(name)
        if value != at_start.get(name) and not name.startswith(_PREFIXES_NEVER_KEPT):
            changes[name] = value
    if mask_in_force() != os.environ.get(MASK):
        changes.pop(MASK, None)
    return changes


def mask_in_force() -> str | None:
    """Return the CUDA_VISIBLE_DEVICES that CUDA has read.

    A value that was set later has had no effect. Restoring it would hide the GPU that was used.
    """
    if cuda_driver.start.seen:
        return cuda_driver.start.mask
    mask = os.environ.get(MASK)
    devices = allocator.devices()
    if mask is not None and devices and len(devices) != len(mask.split(",")):
        return own_process.environment_at_start().get(MASK)
    return mask


def restore_variables(
    kept: Changes, index: Index, replace: bool, undo: contextlib.ExitStack
) -> list[str]:
    """Set the kept environment variables, and return notes for the report.

    A variable that this process has changed too stays as it is, unless `replace` is set.
    """
    changed_here = _changes_since_the_start()
    notes = []
    left_alone = []
    for name, value in _with_the_right_mask(kept, index).items():
        if os.environ.get(name) == value:
            continue
        if name in changed_here and not replace:
            left_alone.append(name)
            continue
        undo.callback(_set_variable, name, os.environ.get(name))
        _set_variable(name, value)
        if name in (MASK, ORDER) and value is not None:
            notes.append(messages.mask_was_set(name, value))
    if left_alone:
        notes.append(messages.environment_was_left_alone(left_alone))
    return notes


def _with_the_right_mask(kept: Changes, index: Index) -> Changes:
    """Add or remove the variables that choose the GPUs.

    They number the GPUs of one machine, and have an effect only until CUDA starts.
    """
    if index.host != platform.node() or cuda_driver.has_started():
        return {name: value for name, value in kept.items() if name not in (MASK, ORDER)}
    inherited: Changes = {}
    if MASK not in os.environ:
        if index.order is not None and ORDER not in os.environ:
            inherited[ORDER] = index.order
        if index.mask is not None:
            inherited[MASK] = index.mask
    return inherited | kept


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def working_folder() -> str:
    """Return the working folder, or an empty string if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return ""


def restore_working_folder(
    kept: str, started_in: str, replace: bool, undo: contextlib.ExitStack
) -> list[str]:
    """Enter the kept folder, and return notes for the report.

    If this process has changed its folder too, it stays there, unless `replace` is set.
    """
    present = working_folder()
    if kept in ("", present):
        return []
    if not os.path.isdir(kept):
        return [messages.folder_has_gone(kept)]
    if present != started_in and not replace:
        return [messages.folder_was_left_alone(kept, present)]
    os.chdir(kept)
    if present:
        undo.callback(os.chdir, present)
    return [messages.folder_was_entered(kept)]


def import_path() -> list[str]:
    """Return `sys.path`, and after it the folders that the user's modules were imported from.

    Such a folder is missing from `sys.path` once the working folder has changed.
    """
    folders = _absolute_sys_path()
    for name, module in list(sys.modules.items()):
        if "." in name or name.startswith("__") or not is_users_module(name):
            continue
        file = Path(own_attributes(module)["__file__"]).absolute()
        folder = file.parent
        if file.stem == "__init__":
            folder = folder.parent
        if str(folder) not in folders:
            folders.append(str(folder))
    return folders


def users_import_folders() -> list[tuple[int, str]]:
    """Return each folder of the import path with its position, but for Python's own folders."""
    standard_library = os.path.dirname(os.__file__)
    pythons_own = (*site.getsitepackages(), site.getusersitepackages(), standard_library)
    folders = []
    for position, folder in enumerate(import_path()):
        if os.path.exists(folder) and not folder.startswith(pythons_own):
            folders.append((position, folder))
    return folders


def restore_import_folders(folders: list[tuple[int, str]]) -> None:
    present = set(_absolute_sys_path())
    for position, folder in folders:
        if folder not in present and os.path.exists(folder):
            sys.path.insert(position, folder)
            present.add(folder)


def _absolute_sys_path() -> list[str]:
    folders = []
    for entry in sys.path:
        # The working folder may have been deleted, and an entry need not be a path.
        with contextlib.suppress(FileNotFoundError, TypeError):
            folders.append(os.path.abspath(entry))
    return folders
