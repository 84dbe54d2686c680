"""The front end that a session has when there is no other: a plain Python script's."""

import os
import sys
from dataclasses import dataclass
from typing import TextIO

from ..display import text
from ..holders.roots import RootProvider
from ..keep.files import Identity
from ..machine import own_threads
from ..results import to_json
from .views import document_for
from .wording import PYTHON


@dataclass
class _Settings:
    footers: bool = True
    warnings: bool = True
    history_length: int = 2000


class Script:
    """Its variables are those of `__main__`, and it writes to standard error."""

    def __init__(self, stream: TextIO | None = None) -> None:
        """Without a stream, it writes to whatever `sys.stderr` is at the time."""
        own_threads.hide()
        self._stream = stream
        self.roots = RootProvider()
        self.wording = PYTHON
        self.settings = _Settings()

    def cells(self) -> list[str]:
        return []

    def typed_cells(self) -> list[str]:
        return []

    def offer_cell(self, source: str) -> None:
        """A script has no cells."""

    def identity(self) -> Identity:
        return Identity(self.roots.namespace.get("__file__"), None, os.getcwd())

    def show(self, result: object, as_json: bool = False) -> None:
        shown = to_json(result) if as_json else self.as_text(result)
        print(shown, file=self._stream or sys.stderr, flush=True)

    def as_text(self, result: object) -> str:
        return text.render(document_for(result, self.wording))

    def show_progress(self, line: str) -> None:
        """A function that returns its answer prints nothing."""

    def note_change(self) -> None:
        """Nothing follows a script's figures as they move."""

    def end_process(self) -> None:
        from ..keep import release

        release.exit_now(self.roots)
