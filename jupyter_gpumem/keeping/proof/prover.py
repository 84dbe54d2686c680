"""The kernel's side of the proof: it has the file loaded, and compares what comes back."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import archive, fingerprint
from ..archive import Variable
from ..fingerprint import Fingerprint, Fingerprinter, Summary
from ..losses import Kind, Loss
from ..module_places import Place
from .process import Crashed, GaveUp, SecondProcess

# A new kernel may well have what the second process lacked.
_LACKS_HARDWARE = re.compile(
    r"cuda|gpu|nvidia|accelerator|MemoryError|allocate memory", re.IGNORECASE
)
_CRASHES = Loss("loading it crashes the process")
_CHANGING = Loss("another thread is changing it", Kind.UNCHECKED)
_MOST_CRASHES = 5


class Prover:
    """The process starts at once, and imports the user's libraries while the kernel pickles."""

    def __init__(
        self, modules: list[str], machinery: list[str], show: Callable[[str], None]
    ) -> None:
        self._machinery, self._show = machinery, show
        self._doing = "importing your libraries"
        self._crashes = 0
        self._gave_up: str | None = None
        self._process = SecondProcess(machinery, self.show_progress)
        self._process.tell("import_modules", modules)

    def close(self) -> None:
        self._process.end()

    def fresh_settings(self) -> dict[str, Any]:
        """PyTorch's, after no more than the imports."""
        return self._ask_or_nothing("torch_settings")

    def fresh_values(self, places: list[Place]) -> dict[Place, Summary | None]:
        """Those that it could not look at are left out."""
        return self._ask_or_nothing("summaries", places) if places else {}

    def check(
        self,
        path: Path,
        records: list[archive.Storage],
        originals: dict[Variable, Any],
        places: list[Place],
        new_fingerprinter: Callable[[], Fingerprinter],
    ) -> dict[str, Loss]:
        """Returns the variables that do not come back the same. An import is no data, and may
        need the GPU or the notebook, so it is not held against its variable."""
        values = {
            variable.name: value for variable, value in originals.items() if not variable.imported
        }
        self._doing = "comparing your variables"
        fingerprinter = new_fingerprinter()
        ours = functools.cache(lambda name: fingerprinter.fingerprint(values[name]))
        losses: dict[str, Loss] = {}
        copies: dict[str, Fingerprint] = {}
        while not self._gave_up:
            remaining = [variable for variable in originals if variable.name not in losses]
            names = [name for name in values if name not in losses]
            self._process.bytes_to_read = path.stat().st_size
            self._process.send("load", path, records, remaining, places)
            self._process.send("fingerprints", names)
            for name in names:  # Both processes work at once.
                self.show_progress()
                ours(name)
            try:
                failures, copies = self._process.receive(), self._process.receive()
            except (Crashed, GaveUp) as end:
                if isinstance(end, Crashed) and self._process.loading:
                    losses[self._process.loading] = _CRASHES
                self._recover(end)
            else:
                losses |= {name: _failure_to_load(reason) for name, reason in failures.items()}
                break
        again = new_fingerprinter()
        for name in values.keys() - losses.keys():
            copy = copies.get(name)
            if copy is None:
                losses[name] = Loss(str(self._gave_up), Kind.UNCHECKED)
            elif copy != ours(name):
                losses[name] = _difference(ours(name), copy, again.fingerprint(values[name]))
        return {name: losses[name] for name in values if name in losses}

    def _ask_or_nothing(self, method: str, *arguments: Any) -> dict[Any, Any]:
        answer: dict[Any, Any] = {}
        try:
            if not self._gave_up:
                answer = self._process.ask(method, *arguments)
        except (Crashed, GaveUp) as end:
            self._recover(end)
        return answer

    def _recover(self, end: Crashed | GaveUp) -> None:
        self._process.end()
        self._crashes += 1
        if isinstance(end, GaveUp):
            self._gave_up = str(end)
        elif self._crashes >= _MOST_CRASHES:
            self._gave_up = "the second process, which checks the file, keeps crashing"
        else:
            self._process = SecondProcess(self._machinery, self.show_progress)

    def show_progress(self) -> None:
        name = self._process.loading
        doing = f"`{name}`" if name else self._doing
        self._show(f"Checking in a second process: {doing}…")


def _difference(original: Fingerprint, copy: Fingerprint, original_again: Fingerprint) -> Loss:
    if original_again != original:
        return _CHANGING
    return Loss(f"it would come back {fingerprint.difference(original, copy)}")


def _failure_to_load(reason: str) -> Loss:
    if _LACKS_HARDWARE.search(reason):
        return Loss(f"it cannot be checked without a GPU or more RAM ({reason})", Kind.UNCHECKED)
    return Loss(f"it cannot be loaded again ({reason})")
