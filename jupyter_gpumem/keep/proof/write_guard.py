"""Keep the code that the second process runs from changing the user's files.

A module may clear a folder as it is imported, a `__setstate__` may open a log with "w", and a
`__del__` may end a worker. This guards against such accidents. It is no sandbox.
"""

import builtins
import contextlib
import filecmp
import io
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from .. import logging_settings
from . import landlock


class WriteGuard:
    """Files under `scratch` may be changed. `on_new_path` hears of each that is made elsewhere."""

    def __init__(self, scratch: str, on_new_path: Callable[[str], None]) -> None:
        self._scratch, self._on_new_path = scratch, on_new_path
        self._made_here: set[str] = set()
        self._harms: list[str] = []
        self._stand_ins: dict[str, str] = {}  # for files that would have been overwritten
        sys.addaudithook(self._audit)
        landlock.forbid_destruction(exempt=[scratch, "/dev", "/proc"])

    @contextlib.contextmanager
    def importing(self) -> Iterator[list[str]]:
        """Writes to files that exist go elsewhere, so that the import can succeed. Afterwards the
        list has what the import would have destroyed."""
        plain_open, torch = io.open, sys.modules.get("torch")

        def open_elsewhere(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
            if "w" in mode or "a" in mode:
                file = self._elsewhere(file, overwrites="w" in mode)
            return plain_open(file, mode, *arguments, **options)

        def save_elsewhere(value: Any, f: Any, *arguments: Any, **options: Any) -> None:
            file = self._elsewhere(f, overwrites=True)
            sys.modules["torch.serialization"].save(value, file, *arguments, **options)

        patches: list[tuple[Any, str, Any]] = [
            (builtins, "open", open_elsewhere),
            (io, "open", open_elsewhere),
        ]
        if torch:  # It opens its file in C++.
            patches.append((torch, "save", save_elsewhere))
        self._harms, self._stand_ins = [], {}
        with contextlib.ExitStack() as undo:
            undo.callback(self._note_changed_files)
            undo.enter_context(logging_settings.appending_to_logs())
            for module, name, function in patches:
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, function)
            yield self._harms

    def _elsewhere(self, target: Any, overwrites: bool) -> Any:
        if not isinstance(target, str | bytes | os.PathLike):
            return target
        self._note_if_new(target)
        if not os.path.isfile(target) or self._is_ours(_absolute(target)):
            return target
        stand_in = os.path.join(
            tempfile.mkdtemp(dir=self._scratch), os.path.basename(_absolute(target))
        )
        if overwrites:
            self._stand_ins[_absolute(target)] = stand_in
        return stand_in

    def _note_changed_files(self) -> None:
        for path, stand_in in self._stand_ins.items():
            with contextlib.suppress(OSError):
                if _has_contents(path) and not filecmp.cmp(path, stand_in, shallow=False):
                    self._harms.append(f"overwrite {path}")

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.mkdir" or (event == "open" and arguments[2] & os.O_CREAT):
            self._note_if_new(arguments[0])
        if event == "open" and arguments[2] & os.O_TRUNC:
            self._protect(arguments[0], "overwrite")
        elif event in ("os.remove", "os.truncate", "shutil.rmtree"):
            self._protect(arguments[0], "remove")
        elif event == "os.rename":
            self._protect(arguments[0], "move")
            self._protect(arguments[1], "overwrite")
        elif event in ("os.kill", "os.killpg") and arguments[1] and arguments[0] != os.getpid():
            raise PermissionError(f"it would send a signal to process {arguments[0]}")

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
            self._harms.append(f"{verb} {path}")
            raise PermissionError(f"it would {verb} {path}")

    def _is_ours(self, path: str) -> bool:
        return path in self._made_here or path.startswith(self._scratch)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _has_contents(path: str) -> bool:
    status = os.stat(path) if os.path.exists(path) else os.lstat(path)
    return stat.S_ISDIR(status.st_mode) or status.st_size > 0
