"""Put a document into the running cell's output."""

import contextlib
import sys
import threading
import uuid
from collections.abc import Iterator
from typing import Any

from ...display import html, text
from ...display.document import Document, Text


class Output:
    """A kernel gets HTML and text, and a terminal gets text alone."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._is_kernel = getattr(shell, "kernel", None) is not None
        # Each thread that may show progress has a display id here, from its first line on.
        self._progress: dict[int, str | None] = {}

    def show(self, document: Document, **options: Any) -> None:
        plain = text.render(document)
        if self._is_kernel:
            data = {"text/plain": plain, "text/html": html.render(document)}
            self._shell.display_pub.publish(data, **options)
        else:
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            print(plain.encode(encoding, "replace").decode(encoding), flush=True)

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        """Progress is shown only inside this, on one line that is blank again afterwards."""
        self._progress[threading.get_ident()] = None
        try:
            yield
        finally:
            display_id = self._progress.pop(threading.get_ident())
            if display_id and self._is_kernel:
                self.show(Document([]), transient={"display_id": display_id}, update=True)

    def show_progress(self, line: str) -> None:
        thread = threading.get_ident()
        if thread not in self._progress:
            return
        is_update = self._progress[thread] is not None
        if not is_update:
            self._progress[thread] = uuid.uuid4().hex
        document = Document([Text(line, "muted")])
        self.show(document, transient={"display_id": self._progress[thread]}, update=is_update)
