"""Keep the code that runs in the second process from changing the user's files.

A module may clear a folder as it is imported, a `__setstate__` may open a log with "w", and a
`__del__` may end a worker. This guards against such accidents. It is not a sandbox.
"""

import builtins
import contextlib
import ctypes
import filecmp
import io
import os
import stat
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..state import settings

# Landlock's system calls have the same numbers on every processor.
_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_FOR_VERSION = 1
_RULE_PATH_BENEATH = 1
_VERSION_WITH_TRUNCATE = 3  # This version came with Linux 6.2.
_REMOVE_FOLDER = 1 << 4
_REMOVE_FILE = 1 << 5
_MOVE = 1 << 13
_TRUNCATE = 1 << 14
_DESTRUCTION = _REMOVE_FOLDER | _REMOVE_FILE | _MOVE | _TRUNCATE
_SET_NO_NEW_PRIVILEGES = 38  # Landlock requires this option of `prctl`.


class Harm(NamedTuple):
    """What some code would have done to one of the user's files."""

    verb: str
    path: str

    def __str__(self) -> str:
        return f"{self.verb} {self.path}"


class WriteGuard:
    """Files under `scratch` may be changed. `on_new_path` is told of each file made elsewhere."""

    def __init__(self, scratch: str, on_new_path: Callable[[str], None]) -> None:
        self._scratch = scratch
        self._on_new_path = on_new_path
        self._made_here: set[str] = set()
        self._harms: list[Harm] = []
        self._stand_ins: dict[str, str] = {}  # Each key is a file that would be overwritten.
        sys.addaudithook(self._audit)
        _forbid_destruction(exempt=[scratch, "/dev", "/proc"])

    @contextlib.contextmanager
    def importing(self) -> Iterator[list[Harm]]:
        """Redirect writes to existing files, so that an import that makes them can succeed.

        After the block, the list has what the import would have destroyed.
        """
        plain_open = io.open

        def open_elsewhere(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
            if "w" in mode or "a" in mode:
                file = self._redirect(file, overwrites="w" in mode)
            return plain_open(file, mode, *arguments, **options)

        def save_elsewhere(value: Any, f: Any, *arguments: Any, **options: Any) -> None:
            file = self._redirect(f, overwrites=True)
            sys.modules["torch.serialization"].save(value, file, *arguments, **options)

        self._harms = []
        self._stand_ins = {}
        with contextlib.ExitStack() as undo:
            undo.callback(self._note_changed_files)
            undo.enter_context(settings.appending_to_logs())
            _patch(builtins, "open", open_elsewhere, undo)
            _patch(io, "open", open_elsewhere, undo)
            torch = sys.modules.get("torch")
            if torch:  # `torch.save` opens its file in C++.
                _patch(torch, "save", save_elsewhere, undo)
            yield self._harms

    def _redirect(self, target: Any, overwrites: bool) -> Any:
        """Return a scratch file in place of a file of the user's, and any other target as it is."""
        if not isinstance(target, str | bytes | os.PathLike):
            return target
        self._note_if_new(target)
        if not os.path.isfile(target):
            return target
        path = _absolute(target)
        if self._is_ours(path):
            return target
        stand_in = os.path.join(tempfile.mkdtemp(dir=self._scratch), os.path.basename(path))
        if overwrites:
            self._stand_ins[path] = stand_in
        return stand_in

    def _note_changed_files(self) -> None:
        """Overwriting a file does no harm if the new contents are the same."""
        for path, stand_in in self._stand_ins.items():
            with contextlib.suppress(OSError):
                if _has_contents(path) and not filecmp.cmp(path, stand_in, shallow=False):
                    self._harms.append(Harm("overwrite", path))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if flags & os.O_CREAT:
                self._note_if_new(path)
            if flags & os.O_TRUNC:
                self._protect(path, "overwrite")
        elif event == "os.mkdir":
            self._note_if_new(arguments[0])
        elif event in ("os.remove", "os.truncate", "shutil.rmtree"):
            self._protect(arguments[0], "remove")
        elif event == "os.rename":
            self._protect(arguments[0], "move")
            self._protect(arguments[1], "overwrite")
        elif event in ("os.kill", "os.killpg"):
            pid, signal = arguments
            if signal and pid != os.getpid():
                raise PermissionError(f"it would send a signal to process {pid}")

    def _note_if_new(self, target: Any) -> None:
        if isinstance(target, int) or os.path.lexists(target):
            return
        path = _absolute(target)
        if not self._is_ours(path):
            self._made_here.add(path)
            self._on_new_path(path)

    def _protect(self, target: Any, verb: str) -> None:
        if isinstance(target, int) or not os.path.lexists(target):
            return
        path = _absolute(target)
        if not self._is_ours(path) and _has_contents(path):
            harm = Harm(verb, path)
            self._harms.append(harm)
            raise PermissionError(f"it would {harm}")

    def _is_ours(self, path: str) -> bool:
        return path in self._made_here or path.startswith(self._scratch)


def _patch(module: Any, name: str, function: Any, undo: contextlib.ExitStack) -> None:
    undo.callback(setattr, module, name, getattr(module, name))
    setattr(module, name, function)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _has_contents(path: str) -> bool:
    is_a_broken_link = not os.path.exists(path)
    status = os.stat(path, follow_symlinks=not is_a_broken_link)
    return stat.S_ISDIR(status.st_mode) or status.st_size > 0


def _forbid_destruction(exempt: list[str]) -> None:
    """Have Linux refuse to truncate or remove files, except under these folders.

    Unlike the audit hook, this also binds C code and child processes. It does nothing where
    Landlock is missing or too old.
    """
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_FOR_VERSION)
    if version < _VERSION_WITH_TRUNCATE:
        return
    forbidden = struct.pack("=Q", _DESTRUCTION)
    ruleset = libc.syscall(_CREATE_RULESET, forbidden, ctypes.c_size_t(len(forbidden)), 0)
    for folder in exempt:
        handle = os.open(folder, os.O_PATH)
        rule = struct.pack("=Qi", _DESTRUCTION, handle)
        libc.syscall(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)
        os.close(handle)
    libc.prctl(_SET_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    libc.syscall(_RESTRICT_SELF, ruleset, 0)
