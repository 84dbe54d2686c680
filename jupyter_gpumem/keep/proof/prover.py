"""The kernel's side of the proof: it runs the second process, and starts another after a crash."""

import contextlib
import os
import pickle
import queue
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import psutil

from ...machine import host_memory
from ...units import MIB
from .. import messages
from ..pickling.archive import Storage, Variable
from ..pickling.fingerprint import Fingerprint, Summary
from ..pickling.losses import Kind, Loss
from ..pickling.values import Place
from ..state import environment, settings
from .server import Message
from .write_guard import Harm

_BOOT = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.server import main; main()"
_SECONDS_BETWEEN_CHECKS = 0.1
_SECONDS_FOR_ONE_STEP = 300  # The time for reading the file is added to this.
_SLOWEST_BYTES_PER_SECOND = 5 * MIB
_LEAST_FREE_RAM = 200 * MIB
_MOST_CRASHES = 5
_START_OF_A_HARM = 100  # An error that quotes a harm is cut short, so only this much is compared.

# A new kernel may well have the GPU or the RAM that the second process lacked.
_LACKS_HARDWARE = re.compile(
    r"cuda|gpu|nvidia|accelerator|MemoryError|allocate memory", re.IGNORECASE
)


class _Crashed(Exception):
    """The second process has ended by itself."""


class _GaveUp(Exception):
    """We have ended the second process. The message is the reason for a `Loss`."""


class Prover:
    """The second process starts at once, and imports `modules` while the kernel pickles."""

    def __init__(
        self, modules: list[str], machinery: list[str], show: Callable[[str], None]
    ) -> None:
        self._modules = modules
        self._machinery = machinery
        self._show = show
        self._earlier_harms: dict[str, Harm] = {}  # Processes that have crashed reported these.
        self._crashes = 0
        self._reason_to_give_up = ""
        self._process = self._start(modules)

    def close(self) -> None:
        self._process.end()

    def harmful_imports(self) -> dict[str, Harm]:
        """Return the modules whose import would destroy a file, each with what it would do."""
        return self._earlier_harms | self._process.harms

    def fresh_settings(self) -> settings.Fresh:
        fresh: settings.Fresh = self._ask("fresh_settings", default=settings.Fresh({}, {}))
        return fresh

    def fresh_values(self, places: list[Place]) -> dict[Place, Summary | None]:
        """Summarize these places after a fresh import. Those that it cannot see are left out."""
        summaries: dict[Place, Summary | None] = {}
        if places:
            summaries = self._ask("summaries", places, default={})
        return summaries

    def load(
        self, path: Path, records: list[Storage], variables: list[Variable], places: list[Place]
    ) -> dict[str, Fingerprint | Loss]:
        """Load the variables, and return the fingerprint of each, or why it has none.

        Imported values are left out. They are not data, and may need the GPU or the notebook.
        """
        names = [variable.name for variable in variables if not variable.imported]
        outcomes: dict[str, Fingerprint | Loss] = {}
        while not self._reason_to_give_up:
            remaining = [variable for variable in variables if variable.name not in outcomes]
            self._process.bytes_to_read = path.stat().st_size
            try:
                errors = self._process.ask("load", path, records, remaining)
                outcomes |= self._process.ask("fingerprints", names, places)
            except (_Crashed, _GaveUp) as failure:
                if isinstance(failure, _Crashed) and self._process.loading:
                    outcomes[self._process.loading] = Loss("loading it crashes Python")
                self._recover(failure)
                continue
            for name, error in errors.items():
                outcomes[name] = self._loss_from(error)
            break
        unchecked = Loss(self._reason_to_give_up, Kind.UNCHECKED)
        return {name: outcomes.get(name, unchecked) for name in names}

    def _start(self, modules: list[str]) -> "_SecondProcess":
        process = _SecondProcess(self._machinery, self._show_progress)
        process.tell("import_modules", modules)
        return process

    def _ask(self, method: str, *arguments: Any, default: Any) -> Any:
        if self._reason_to_give_up:
            return default
        try:
            return self._process.ask(method, *arguments)
        except (_Crashed, _GaveUp) as failure:
            self._recover(failure)
            return default

    def _recover(self, failure: _Crashed | _GaveUp) -> None:
        self._process.end()
        self._earlier_harms = self.harmful_imports()
        self._crashes += 1
        if isinstance(failure, _GaveUp):
            self._reason_to_give_up = str(failure)
        elif self._crashes >= _MOST_CRASHES:
            self._reason_to_give_up = "the process that checks the file keeps crashing"
        elif self._process.loading is None:  # An import has crashed, and would do so again.
            self._process = self._start([])
        else:
            self._process = self._start(self._modules)

    def _show_progress(self) -> None:
        self._show(messages.checking(self._process.loading))

    def _loss_from(self, error: str) -> Loss:
        """Judge an error that the user's code or a library has raised while a variable loaded."""
        if _LACKS_HARDWARE.search(error):
            return Loss(f"it cannot be checked without a GPU or more RAM ({error})", Kind.UNCHECKED)
        harms = self.harmful_imports().values()
        needs_a_harmful_import = any(str(harm)[:_START_OF_A_HARM] in error for harm in harms)
        if needs_a_harmful_import or "Permission denied" in error:
            return Loss(f"loading it as a check would change your files ({error})", Kind.UNCHECKED)
        return Loss(f"it cannot be loaded again ({error})")


class _SecondProcess:
    """A `server.Server` in a process that sees no GPU. It answers requests in their order."""

    def __init__(self, machinery: list[str], on_wait: Callable[[], None]) -> None:
        self._on_wait = on_wait
        self._scratch = tempfile.mkdtemp(prefix="gpumem-")
        # In both queues, None marks the end.
        self._messages: queue.SimpleQueue[tuple[Message, Any] | None] = queue.SimpleQueue()
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._open_requests = 0
        self._last_check = 0.0
        self._new_paths: list[str] = []
        self.loading: str | None = None  # The process has got as far as this variable.
        self.harms: dict[str, Harm] = {}
        self.bytes_to_read = 0
        overrides = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "TMPDIR": self._scratch}
        self._process = subprocess.Popen(
            [sys.executable, "-B", "-c", _BOOT, *environment.import_path()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | overrides,
        )
        _start_thread(self._read_messages, self._process.stdout)
        _start_thread(self._write_requests, self._process.stdin)
        self._requests.put(pickle.dumps((self._scratch, sys.argv, machinery)))

    def tell(self, method: str, *arguments: Any) -> None:
        """Send a request, and do not wait for its answer."""
        self._requests.put(pickle.dumps((method, arguments)))
        self._open_requests += 1

    def ask(self, method: str, *arguments: Any) -> Any:
        """Send a request, and return its answer, which comes after those of earlier requests."""
        self.tell(method, *arguments)
        while True:
            kind, content = self._next_message()
            if kind is Message.LOADING:
                self.loading = content
            elif kind is Message.HARM:
                module, harm = content
                self.harms.setdefault(module, harm)
            else:
                self._open_requests -= 1
                if not self._open_requests:
                    return content

    def end(self) -> None:
        """End the process and its children, and remove the files that they have made."""
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
        self._process.wait()
        self._requests.put(None)
        shutil.rmtree(self._scratch, ignore_errors=True)
        # The newest goes first, so a folder comes after its files. It goes only if it is empty.
        while self._new_paths:
            path = self._new_paths.pop()
            with contextlib.suppress(OSError):
                if os.path.isdir(path):
                    os.rmdir(path)
                else:
                    os.remove(path)

    def _next_message(self) -> tuple[Message, Any]:
        seconds = _SECONDS_FOR_ONE_STEP + self.bytes_to_read / _SLOWEST_BYTES_PER_SECOND
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._check_now_and_then()
            try:
                message = self._messages.get(timeout=_SECONDS_BETWEEN_CHECKS)
            except queue.Empty:
                continue
            if message is None:
                raise _Crashed
            return message
        self.end()
        raise _GaveUp("loading it as a check did not finish")

    def _check_now_and_then(self) -> None:
        if time.monotonic() - self._last_check < _SECONDS_BETWEEN_CHECKS:
            return
        self._last_check = time.monotonic()
        self._on_wait()
        # Some containers end all their processes when one of them takes too much RAM.
        if host_memory.available().bytes < _LEAST_FREE_RAM:
            self.end()
            raise _GaveUp("there is too little RAM to load it as a check")

    def _read_messages(self, pipe: IO[bytes]) -> None:
        with pipe, contextlib.suppress(Exception):
            while True:
                kind, content = pickle.load(pipe)
                if kind is Message.NEW_PATH:  # `end` needs these even if nobody waits for answers.
                    self._new_paths.append(content)
                else:
                    self._messages.put((kind, content))
        self._messages.put(None)

    def _write_requests(self, pipe: IO[bytes]) -> None:
        """This runs on its own thread, because a write to a full pipe waits."""
        with contextlib.suppress(OSError), pipe:
            while True:
                request = self._requests.get()
                if request is None:
                    return
                pipe.write(request)
                pipe.flush()


def _start_thread(work: Callable[[Any], None], pipe: IO[bytes] | None) -> None:
    threading.Thread(target=work, args=[pipe], name="gpumem-proof", daemon=True).start()
