"""Keep the state file up to date, off the cell's thread: the folder may be slow, full or gone."""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import state_file

_SETTLE = 0.15  # seconds, so that a run of quick cells costs one write
_RETRY = 1.0


class Publisher:
    """Writes what `gather` gives, a moment after each call to `publish`."""

    def __init__(self, shell: Any, gather: Callable[[], dict[str, Any]]) -> None:
        self._path, self._gather = _path_for(shell), gather
        self._pid = os.getpid()
        self._wanted, self._stopped = threading.Event(), threading.Event()
        self._writing = threading.Lock()

    def start(self) -> None:
        if self._path:
            threading.Thread(target=self._run, name="gpumem-state", daemon=True).start()
            atexit.register(self.stop)
            self.publish()

    def publish(self) -> None:
        self._wanted.set()

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stopped.set()
        self._wanted.set()
        if self._path and os.getpid() == self._pid and self._writing.acquire(timeout=1):
            with contextlib.suppress(OSError):
                self._path.unlink()
            self._writing.release()

    def _run(self) -> None:
        while self._wanted.wait() and not self._stopped.wait(_SETTLE):
            self._wanted.clear()
            with contextlib.suppress(Exception):  # the sidebar says so if the file is missing
                gathered = self._gather()
                while not self._write(gathered) and not self._wanted.wait(_RETRY):
                    pass
            if self._stopped.is_set():
                return

    def _write(self, state: dict[str, Any]) -> bool:
        """On Windows it fails whenever the server is reading the file."""
        with self._writing, contextlib.suppress(OSError):
            if self._path and not self._stopped.is_set():
                state_file.write(self._path, state)
            return True
        return False


def connection_file(shell: Any) -> str | None:
    app = getattr(getattr(shell, "kernel", None), "parent", None)
    found = getattr(app, "abs_connection_file", None)
    return found if isinstance(found, str) else None


def _path_for(shell: Any) -> Path | None:
    file = connection_file(shell)
    return Path(file + state_file.SUFFIX) if file else None
