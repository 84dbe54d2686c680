"""Start the second process, exchange messages with it, and end it."""

import contextlib
import os
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import IO, Any

import psutil

from ...machine import host_memory
from ...units import MIB
from .. import import_path
from .server import ANSWER, HARM, LOADING, NEW_PATH

_BOOT = f"import sys; sys.path[:] = sys.argv[1:]; from {__package__}.server import main; main()"
_LOOK_EVERY = 0.1  # seconds
_LEAST_RAM = 200 * MIB
_PATIENCE = 300  # seconds for one step, besides the time for reading the file
_SLOWEST_READING = 5 * MIB  # in a second


class Crashed(Exception):
    """The process has ended by itself."""


class GaveUp(Exception):
    """The process was ended for the reason that this gives."""


class SecondProcess:
    """It sees no GPU. Requests are answered in order."""

    def __init__(self, machinery: list[str], on_wait: Callable[[], None]) -> None:
        self._on_wait = on_wait
        self._scratch = tempfile.mkdtemp(prefix="gpumem-")
        self._messages: queue.SimpleQueue[tuple[str, Any] | None] = queue.SimpleQueue()
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._wanted: deque[bool] = deque()  # whether each answer that is due will be asked for
        self._last_look = 0.0
        self._new_paths: list[str] = []
        self.loading: str | None = None  # the variable that it has reached
        self.harms: dict[str, str] = {}  # what importing each module would have destroyed
        self.bytes_to_read = 0
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
        self._process = subprocess.Popen(
            [sys.executable, "-B", "-c", _BOOT, *import_path.search_path()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment | {"TMPDIR": self._scratch},
        )
        for work, pipe in (
            (self._listen, self._process.stdout),
            (self._speak, self._process.stdin),
        ):
            threading.Thread(target=work, args=[pipe], name="gpumem-proof", daemon=True).start()
        self._requests.put(pickle.dumps((self._scratch, sys.argv, machinery)))

    def tell(self, method: str, *arguments: Any) -> None:
        """Send a request whose answer is of no interest."""
        self.send(method, *arguments)
        self._wanted[-1] = False

    def send(self, method: str, *arguments: Any) -> None:
        self._requests.put(pickle.dumps((method, arguments)))
        self._wanted.append(True)

    def receive(self) -> Any:
        while True:
            kind, content = self._next_message()
            if kind == LOADING:
                self.loading = content
            elif kind == HARM:
                self.harms.setdefault(*content)
            elif kind == ANSWER and self._wanted.popleft():
                return content

    def ask(self, method: str, *arguments: Any) -> Any:
        self.send(method, *arguments)
        return self.receive()

    def end(self) -> None:
        """It also removes what the process has made."""
        if self._process.poll() is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    child.kill()
            self._process.kill()
        self._process.wait()
        self._requests.put(None)
        shutil.rmtree(self._scratch, ignore_errors=True)
        while self._new_paths:  # A folder comes after its files, and goes only if it is empty.
            path = self._new_paths.pop()
            with contextlib.suppress(OSError):
                remove = os.rmdir if os.path.isdir(path) else os.remove
                remove(path)

    def _next_message(self) -> tuple[str, Any]:
        deadline = time.monotonic() + _PATIENCE + self.bytes_to_read / _SLOWEST_READING
        while time.monotonic() < deadline:
            self._look()
            with contextlib.suppress(queue.Empty):
                message = self._messages.get(timeout=_LOOK_EVERY)
                if message is None:
                    raise Crashed
                return message
        self.end()
        raise GaveUp("loading did not finish in a second process")

    def _look(self) -> None:
        """Some containers end all their processes when one of them takes too much RAM."""
        if time.monotonic() - self._last_look < _LOOK_EVERY:
            return
        self._last_look = time.monotonic()
        self._on_wait()
        if host_memory.available().bytes < _LEAST_RAM:
            self.end()
            raise GaveUp("there is too little RAM to load it in a second process")

    def _listen(self, answers: IO[bytes]) -> None:
        with answers, contextlib.suppress(Exception):
            while True:
                kind, content = pickle.load(answers)
                if kind == NEW_PATH:
                    self._new_paths.append(content)
                else:
                    self._messages.put((kind, content))
        self._messages.put(None)

    def _speak(self, requests: IO[bytes]) -> None:
        """On a thread of its own, since a full pipe makes the writer wait."""
        with contextlib.suppress(OSError), requests:
            while request := self._requests.get():
                requests.write(request)
                requests.flush()
