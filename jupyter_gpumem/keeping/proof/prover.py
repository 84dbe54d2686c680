"""The kernel's side of the proof: it has the file loaded, and compares what comes back."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import archive, fingerprint
from ..archive import Variable
from ..fingerprint import Fingerprinter, Summary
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
        losses: dict[str, Loss] = {}
        while not self._gave_up:
            remaining = [variable for variable in originals if variable.name not in losses]
            self._process.bytes_to_read = path.stat().st_size
            try:
                failures = self._process.ask("load", path, records, remaining, places)
                losses |= {name: _failure_to_load(reason) for name, reason in failures.items()}
                self._compare(originals, losses, new_fingerprinter)
                break
            except Crashed:
                if self._process.loading:
                    losses[self._process.loading] = _CRASHES
                self._start_again()
            except GaveUp as reason:
                self._gave_up = str(reason)
        if self._gave_up:
            unchecked = Loss(self._gave_up, Kind.UNCHECKED)
            losses = {variable.name: unchecked for variable in originals} | losses
        imports = {variable.name for variable in originals if variable.imported}
        return {name: loss for name, loss in losses.items() if name not in imports}

    def _compare(
        self,
        originals: dict[Variable, Any],
        losses: dict[str, Loss],
        new_fingerprinter: Callable[[], Fingerprinter],
    ) -> None:
        names = {}
        for variable, value in originals.items():
            if variable.name not in losses and not variable.imported:
                names[variable.name] = value
                self._process.send("fingerprint", variable.name)
        fingerprinter = new_fingerprinter()
        for name, value in names.items():
            self._process.loading = name
            original = fingerprinter.fingerprint(value)
            copy = self._process.receive()
            if copy == original:
                continue
            if new_fingerprinter().fingerprint(value) != original:
                losses[name] = _CHANGING
            else:
                losses[name] = Loss(f"it would come back {fingerprint.difference(original, copy)}")

    def _ask_or_nothing(self, method: str, *arguments: Any) -> dict[Any, Any]:
        answer: dict[Any, Any] = {}
        try:
            if not self._gave_up:
                answer = self._process.ask(method, *arguments)
        except Crashed:
            self._start_again()
        except GaveUp as reason:
            self._gave_up = str(reason)
        return answer

    def _start_again(self) -> None:
        self._process.end()
        self._crashes += 1
        if self._crashes < _MOST_CRASHES:
            self._process = SecondProcess(self._machinery, self.show_progress)
        else:
            self._gave_up = "the second process, which checks the file, keeps crashing"

    def show_progress(self) -> None:
        name = self._process.loading
        doing = f"`{name}`" if name else "importing your libraries"
        self._show(f"Checking in a second process: {doing}…")


def _failure_to_load(reason: str) -> Loss:
    if _LACKS_HARDWARE.search(reason):
        return Loss(f"it cannot be checked without a GPU or more RAM ({reason})", Kind.UNCHECKED)
    return Loss(f"it cannot be loaded again ({reason})")
