"""The second process's own side. It answers pickled requests until the kernel ends it."""

import builtins
import contextlib
import gc
import importlib
import os
import pickle
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...holders.roots import RootProvider
from ...interpreter.objects import MISSING
from .. import archive, data, logging_settings, torch_settings
from ..archive import ModuleValue, Variable
from ..fingerprint import Fingerprint, Fingerprinter, Summary
from ..module_places import Place
from .mapped_reader import MappedReader
from .write_guard import WriteGuard

ANSWER, LOADING, NEW_PATH, HARM = "answer", "loading", "new path", "harm"


class _StandIn:
    """It takes the place of the shell, or of another part of the kernel."""


class _Roots(RootProvider):
    def __init__(self, labels: list[str]) -> None:
        self._machinery = {label: _StandIn() for label in labels} | super().machinery()

    def machinery(self) -> dict[str, object]:
        return self._machinery


class Server:
    """Each public method is a request."""

    def __init__(
        self,
        send: Callable[[str, Any], None],
        scratch: str,
        arguments: list[str],
        machinery: list[str],
    ) -> None:
        sys.argv = arguments
        sys.modules["__main__"] = types.ModuleType("__main__")
        self._send = send
        self._roots = _Roots(machinery)
        self._roots.namespace["__builtins__"] = builtins
        self._guard = WriteGuard(scratch, lambda path: send(NEW_PATH, path))
        self._values: dict[str, Any] = {}
        self._readers: list[MappedReader] = []  # Nothing is ever freed, so no `__del__` runs.
        self._places: list[Place] = []

    def import_modules(self, names: list[str]) -> None:
        for name in names:
            self._import(name)

    def settings(self) -> dict[str, Any]:
        return {"torch": torch_settings.read(), "logging": logging_settings.read()}

    def summaries(self, places: list[Place]) -> dict[Place, Summary | None]:
        """None where the module has no such value. A module that cannot be imported is left out."""
        imported = {
            name for name in dict.fromkeys(place.module for place in places) if self._import(name)
        }
        fingerprinter = self._new_fingerprinter([])
        found: dict[Place, Summary | None] = {}
        for place in places:
            value = place.value()
            if place.module in imported:
                found[place] = None if value is MISSING else fingerprinter.summary(value)[0]
        return found

    def load(
        self,
        path: Path,
        records: list[archive.Storage],
        variables: list[Variable],
        places: list[Place],
    ) -> dict[str, str]:
        """Returns the reason for each failure."""
        reader = MappedReader(path.open("rb"), records, self._roots)
        self._readers.append(reader)
        failures = reader.read_all(
            variables, self._bind, lambda variable: self._send(LOADING, variable.name)
        )
        self._places = places
        return failures

    def fingerprints(self, names: list[str]) -> dict[str, Fingerprint]:
        """Those that did not load are left out."""
        fingerprinter = self._new_fingerprinter(self._places)
        found = {}
        for name in names:
            if name in self._values:
                self._send(LOADING, name)
                found[name] = fingerprinter.fingerprint(self._values[name])
        return found

    def _bind(self, variable: Variable, value: Any) -> None:
        self._values[variable.name] = value
        if not isinstance(variable, ModuleValue):
            self._roots.namespace[variable.name] = value

    def _new_fingerprinter(self, places: list[Place]) -> Fingerprinter:
        return Fingerprinter(self._roots, lambda source: data.checksum(source, self._drop), places)

    def _drop(self, piece: memoryview) -> None:
        for reader in self._readers:
            reader.drop_from_ram(piece)

    def _import(self, name: str) -> bool:
        # If it fails, a variable that needs it will say what is wrong.
        with self._guard.importing() as harms, contextlib.suppress(Exception, SystemExit):
            importlib.import_module(name)
        if harms:
            self._send(HARM, (name, harms[0]))
        return name in sys.modules


def main() -> None:
    """The user's code must not read the requests, nor print into the answers."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    with contextlib.suppress(OSError):  # If RAM runs out, Linux then ends this and not the kernel.
        Path("/proc/self/oom_score_adj").write_text("1000", encoding="ascii")
    gc.disable()

    def send(kind: str, content: Any) -> None:
        answers.write(pickle.dumps((kind, content)))  # One write cannot mix with another thread's.
        answers.flush()

    try:
        server = Server(send, *pickle.load(requests))
        while True:
            method, arguments = pickle.load(requests)
            send(ANSWER, getattr(server, method)(*arguments))
    finally:
        os._exit(1)  # Exit handlers and finalizers could remove files that the kernel still uses.
