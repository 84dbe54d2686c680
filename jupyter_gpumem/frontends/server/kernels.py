"""The server's kernels: their notebooks, processes and state files."""

import contextlib
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
from jupyter_core.utils import ensure_async

from ...machine import processes
from .. import state_file

_NO_FILE = (0, 0)
_RECENT = 4.0  # seconds; a kernel that runs a cell writes its state more often


@dataclass(frozen=True)
class KernelInfo:
    """One kernel, with the contents of its state file if it has a current one."""

    id: str
    path: str | None  # of its notebook, or its console's name
    pid: int | None  # None on another host
    launched: int | None  # the pid that the server started, which a restart changes
    busy: bool
    closed: bool  # no tab is connected to it
    idle_seconds: float
    state: dict[str, Any] | None


class Kernels:
    """A state file is read again only when it has changed."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._states: dict[str, tuple[object, dict[str, Any] | None]] = {}
        self.latest: dict[str, KernelInfo] = {}

    async def refresh(self) -> dict[str, KernelInfo]:
        sessions = await self._app.session_manager.list_sessions()
        sessions.sort(key=lambda each: each["type"] == "notebook")  # a console may share its kernel
        paths = {each["kernel"]["id"]: _name(each) for each in sessions if each.get("kernel")}
        models = await ensure_async(self._app.kernel_manager.list_kernels())
        self.latest = {
            model["id"]: self._describe(model, paths.get(model["id"])) for model in models
        }
        self._states = {key: self._states[key] for key in self._states.keys() & self.latest.keys()}
        return self.latest

    def aliases(self) -> dict[int, int]:
        """NVML's pid for each kernel that has worked it out."""
        states = (kernel.state for kernel in self.latest.values())
        return {each["nvml_pid"]: each["pid"] for each in states if each and each["nvml_pid"]}

    def sweep(self) -> None:
        """Remove the files of kernels that had no chance to."""
        with contextlib.suppress(OSError):
            for path in Path(self._app.runtime_dir).glob(f"*{state_file.SUFFIX}"):
                if not path.with_suffix("").exists():
                    path.unlink()

    def _describe(self, model: dict[str, Any], path: str | None) -> KernelInfo:
        manager = self._app.kernel_manager.get_kernel(model["id"])
        launched = getattr(getattr(manager, "provisioner", None), "pid", None)
        found = self._state_of(model["id"], manager.connection_file, launched) if launched else None
        last_activity = datetime.fromisoformat(model["last_activity"].replace("Z", "+00:00"))
        return KernelInfo(
            id=model["id"],
            path=path,
            pid=found["pid"] if found else launched or None,
            launched=launched or None,
            # A new connection can make the server think that a running kernel is idle.
            busy=model.get("execution_state") == "busy"
            or bool(found and found["running"] and is_recent(found)),
            closed=model.get("connections") == 0,
            idle_seconds=max(0, time.time() - last_activity.timestamp()),
            state=found,
        )

    def _state_of(self, kernel: str, connection_file: str, launched: int) -> dict[str, Any] | None:
        path = Path(connection_file + state_file.SUFFIX)
        try:
            status = path.stat()
        except OSError:
            return None
        # A restarted kernel has the same file and a new process.
        version = (launched, status.st_ino, status.st_mtime_ns, status.st_size)
        if self._states.get(kernel, _NO_FILE)[0] != version:
            found = state_file.read(path)
            self._states[kernel] = (
                version,
                found if found and _is_current(found, launched) else None,
            )
        return self._states[kernel][1]


def is_recent(state: dict[str, Any]) -> bool:
    return bool(time.time() - state["written"] < _RECENT)


def _name(session: dict[str, Any]) -> str:
    """A console's path is made up."""
    return str((session["type"] == "console" and session["name"]) or session["path"])


def _is_current(found: dict[str, Any], launched: int) -> bool:
    """Whether its writer is alive, and is the process launched or, behind a wrapper, a child."""
    writer = processes.find(found["pid"])
    with contextlib.suppress(psutil.Error):
        if writer and abs(writer.create_time() - found["started"]) < 2:
            return writer.pid == launched or any(p.pid == launched for p in writer.parents())
    return False
