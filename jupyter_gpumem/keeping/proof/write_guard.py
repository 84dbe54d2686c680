"""Keep the code that loading runs from destroying anything while the kernel still lives.

A `__setstate__` may open a log with "w", and a `__del__` may remove a folder or end a worker. This
guards against such accidents in Python code. It is no sandbox.
"""

import os
import stat
import sys
from typing import Any


def install(scratch: str) -> None:
    """Files under `scratch`, and those that this process has made, may be changed."""
    made_here: set[str] = set()

    def note_if_new(target: Any) -> None:
        if not isinstance(target, int) and not os.path.lexists(target):
            made_here.add(_absolute(target))

    def protect(target: Any, verb: str) -> None:
        if isinstance(target, int) or not os.path.lexists(target):
            return
        path = _absolute(target)
        if path not in made_here and not path.startswith(scratch) and _has_contents(path):
            raise PermissionError(f"it would {verb} {path}")

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.mkdir" or (event == "open" and arguments[2] & os.O_CREAT):
            note_if_new(arguments[0])
        if event == "open" and arguments[2] & os.O_TRUNC:
            protect(arguments[0], "overwrite")
        elif event in ("os.remove", "os.truncate", "shutil.rmtree"):
            protect(arguments[0], "remove")
        elif event == "os.rename":
            protect(arguments[0], "move")
            protect(arguments[1], "overwrite")
        elif event in ("os.kill", "os.killpg") and arguments[1] and arguments[0] != os.getpid():
            raise PermissionError(f"it would send a signal to process {arguments[0]}")

    sys.addaudithook(audit)


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


def _has_contents(path: str) -> bool:
    status = os.stat(path) if os.path.exists(path) else os.lstat(path)
    return stat.S_ISDIR(status.st_mode) or status.st_size > 0
