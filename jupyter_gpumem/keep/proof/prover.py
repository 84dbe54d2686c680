"""The kernel's side of the proof: it has the file loaded, and outlasts a crash in that."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import archive
from ..archive import Variable
from ..fingerprint import Fingerprint, Summary
from ..losses import Kind, Loss
from ..module_places import Place
from .process import Crashed, GaveUp, SecondProcess

# A new kernel may well have what the second process lacked.
_LACKS_HARDWARE = re.compile(
    r"cuda|gpu|nvidia|accelerator|MemoryError|allocate memory", re.IGNORECASE
)
_CRASHES = Loss("loading it crashes the process")
_MOST_CRASHES = 5


class Prover:
    """The process starts at once, and imports the user's libraries while the kernel pickles."""

    def __init__(
        self, modules: list[str], machinery: list[str], show: Callable[[str], None]
    ) -> None:
        self._machinery, self._show = machinery, show
        self._harms: dict[str, str] = {}  # from the processes that have crashed
        self._crashes = 0
        self._gave_up: str | None = None
        self._process = SecondProcess(machinery, self._show_progress)
        self._process.tell("import_modules", modules)
        self._modules = modules

    def close(self) -> None:
        self._process.end()

    def harmful_imports(self) -> dict[str, str]:
        """For each module, what importing it again would do, as in "remove /a/folder"."""
        return self._harms | self._process.harms

    def fresh_settings(self) -> dict[str, Any]:
        """Those of `torch` and of `logging`, as the imports leave them."""
        return self._ask_or_nothing("settings")

    def fresh_values(self, places: list[Place]) -> dict[Place, Summary | None]:
        """Those that it could not look at are left out."""
        return self._ask_or_nothing("summaries", places) if places else {}

    def load(
        self,
        path: Path,
        records: list[archive.Storage],
        variables: list[Variable],
        places: list[Place],
    ) -> dict[str, Fingerprint | Loss]:
        """What becomes of each variable. An import is no data, and may need the GPU or the
        notebook, so it is left out."""
        names = [variable.name for variable in variables if not variable.imported]
        outcomes: dict[str, Fingerprint | Loss] = {}
        while not self._gave_up:
            remaining = [variable for variable in variables if variable.name not in outcomes]
            self._process.bytes_to_read = path.stat().st_size
            try:
                failures = self._process.ask("load", path, records, remaining, places)
                outcomes |= self._process.ask("fingerprints", names)
            except (Crashed, GaveUp) as end:
                if isinstance(end, Crashed) and self._process.loading:
                    outcomes[self._process.loading] = _CRASHES
                self._recover(end)
            else:
                outcomes |= {
                    name: self._failure_to_load(reason) for name, reason in failures.items()
                }
                break
        unchecked = Loss(str(self._gave_up), Kind.UNCHECKED)
        return {name: outcomes.get(name, unchecked) for name in names}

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
        self._harms = self.harmful_imports()
        self._crashes += 1
        if isinstance(end, GaveUp):
            self._gave_up = str(end)
        elif self._crashes >= _MOST_CRASHES:
            self._gave_up = "the second process, which checks the file, keeps crashing"
        else:
            has_imported = self._process.loading is not None  # Otherwise an import has crashed.
            self._process = SecondProcess(self._machinery, self._show_progress)
            self._process.tell("import_modules", self._modules if has_imported else [])

    def _show_progress(self) -> None:
        name = self._process.loading
        doing = f"`{name}`" if name else "importing your libraries"
        self._show(f"Checking in a second process: {doing}…")

    def _failure_to_load(self, reason: str) -> Loss:
        if _LACKS_HARDWARE.search(reason):
            return Loss(
                f"it cannot be checked without a GPU or more RAM ({reason})", Kind.UNCHECKED
            )
        needs_a_harmful_import = any(
            harm[:100] in reason for harm in self.harmful_imports().values()
        )
        if needs_a_harmful_import or "Permission denied" in reason:
            return Loss(
                f"it cannot be checked, as loading it changes files ({reason})", Kind.UNCHECKED
            )
        return Loss(f"it cannot be loaded again ({reason})")
