"""Describe the server's kernels: their notebooks, their processes and their state files."""

import contextlib
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil
from jupyter_core.utils import ensure_async

from ...machine import processes
from ...results.accounts import Resident
from .. import state_file
from ..state_file import State

# These are in seconds.
_RECENT = 4.0  # A kernel that is running a cell writes its state more often than this.
_START_TIME_TOLERANCE = 2.0

Status = Literal["remote", "unloaded", "outdated", "loaded"]


@dataclass(frozen=True)
class Kernel:
    """One kernel, as the server sees it."""

    id: str
    path: str | None  # This is its notebook's path, or its console's name.
    connection_file: str  # This is only the file's name.
    launched_pid: int | None  # A kernel on another machine has none. A restart changes it.
    closed: bool  # No browser tab is connected to it.
    reported_busy: bool
    idle_seconds: float
    state: State | None  # A kernel that has not loaded the extension has none.

    @property
    def pid(self) -> int | None:
        """The pid of the kernel itself, which the server may have launched through a wrapper."""
        if self.state:
            return self.state.pid
        return self.launched_pid

    @property
    def status(self) -> Status:
        if self.launched_pid is None:
            return "remote"
        if self.state is None:
            return "unloaded"
        if self.state.version < state_file.VERSION:
            return "outdated"
        return "loaded"

    @property
    def has_recent_state(self) -> bool:
        return self.state is not None and time.time() - self.state.written < _RECENT

    @property
    def is_in_a_cell(self) -> bool:
        """A kernel can also be busy with a request that the user has not made."""
        return self.state is not None and self.state.running

    @property
    def is_busy(self) -> bool:
        # A new connection can make Jupyter report a running kernel as idle.
        if self.is_in_a_cell and self.has_recent_state:
            return True
        return self.reported_busy


class _FileVersion(NamedTuple):
    """A state file is read again only when one of these has changed."""

    launched_pid: int  # A restarted kernel has the same file and a new process.
    inode: int
    modified: int
    size: int


class _CachedState(NamedTuple):
    version: _FileVersion
    state: State | None


class Kernels:
    """All kernels of one server, as of the last `refresh`."""

    def __init__(self, app: Any) -> None:
        self.by_id: dict[str, Kernel] = {}
        self.root: str = app.root_dir  # Notebooks' paths start from this folder.
        self._app = app
        self._cache: dict[str, _CachedState] = {}

    async def refresh(self) -> None:
        paths = _paths_by_kernel(await self._app.session_manager.list_sessions())
        kernels = {}
        for model in await ensure_async(self._app.kernel_manager.list_kernels()):
            kernels[model["id"]] = self._describe(model, paths.get(model["id"]))
        self.by_id = kernels
        for ended in self._cache.keys() - kernels.keys():
            del self._cache[ended]

    def aliases(self) -> dict[int, int]:
        """Map NVML's pid to the local pid, for each kernel that has found its entry in NVML."""
        aliases = {}
        for kernel in self.by_id.values():
            if kernel.state and kernel.state.nvml_pid:
                aliases[kernel.state.nvml_pid] = kernel.state.pid
        return aliases

    def owner_of(self, resident: Resident) -> Kernel | None:
        """Find the kernel that this GPU process is, if it is one of this server's."""
        if resident.local_pid is None:
            return None
        for kernel in self.by_id.values():
            if kernel.pid == resident.local_pid:
                return kernel
            # Behind a wrapper script the pid differs, but the command names the connection file.
            if resident.kind == "kernel" and kernel.id in (resident.command or ""):
                return kernel
        return None

    def starter_of(self, resident: Resident) -> Kernel | None:
        """Find the kernel that this GPU process descends from."""
        for kernel in self.by_id.values():
            if kernel.pid and kernel.pid == resident.started_by:
                return kernel
        return None

    def entries_of(self, kernel: Kernel, residents: Iterable[Resident]) -> list[Resident]:
        """Select NVML's entries for this kernel. It has one for each GPU that it uses."""
        entries = []
        for resident in residents:
            owner = self.owner_of(resident)
            if owner and owner.id == kernel.id:
                entries.append(resident)
        return entries

    def remove_stale_files(self) -> None:
        """Remove the state files of kernels that were killed before they could do so."""
        with contextlib.suppress(OSError):
            for path in Path(self._app.runtime_dir).glob(f"*{state_file.SUFFIX}"):
                connection_file = path.with_suffix("")
                if not connection_file.exists():
                    path.unlink()

    def _describe(self, model: dict[str, Any], path: str | None) -> Kernel:
        manager = self._app.kernel_manager.get_kernel(model["id"])
        provisioner = getattr(manager, "provisioner", None)
        launched_pid = getattr(provisioner, "pid", None) or None
        state = None
        if launched_pid:
            state = self._read_state(model["id"], manager.connection_file, launched_pid)
        last_activity = datetime.fromisoformat(model["last_activity"].replace("Z", "+00:00"))
        return Kernel(
            id=model["id"],
            path=path,
            connection_file=Path(getattr(manager, "connection_file", "")).name,
            launched_pid=launched_pid,
            closed=model.get("connections") == 0,
            reported_busy=model.get("execution_state") == "busy",
            idle_seconds=max(0, time.time() - last_activity.timestamp()),
            state=state,
        )

    def _read_state(self, kernel_id: str, connection_file: str, launched_pid: int) -> State | None:
        path = Path(connection_file + state_file.SUFFIX)
        try:
            status = path.stat()
        except OSError:
            return None
        version = _FileVersion(launched_pid, status.st_ino, status.st_mtime_ns, status.st_size)
        cached = self._cache.get(kernel_id)
        if cached and cached.version == version:
            return cached.state
        state = state_file.read(path)
        if state and not _was_written_by(launched_pid, state):
            state = None
        self._cache[kernel_id] = _CachedState(version, state)
        return state


def _paths_by_kernel(sessions: list[dict[str, Any]]) -> dict[str, str]:
    """Name each kernel. Where a notebook and a console share a kernel, the notebook names it."""
    notebooks = {}
    others = {}
    for session in sessions:
        if not session.get("kernel"):
            continue
        kernel_id = session["kernel"]["id"]
        if session["type"] == "notebook":
            notebooks[kernel_id] = session["path"]
        elif session["type"] == "console" and session["name"]:
            others[kernel_id] = session["name"]  # JupyterLab makes up a console's path.
        else:
            others[kernel_id] = session["path"]
    return others | notebooks


def _was_written_by(launched_pid: int, state: State) -> bool:
    """Check that the writer still runs, and is the launched process or a descendant of it."""
    writer = processes.find(state.pid)
    if writer is None:
        return False
    try:
        if abs(writer.create_time() - state.started) >= _START_TIME_TOLERANCE:
            return False
        if writer.pid == launched_pid:
            return True
        return any(parent.pid == launched_pid for parent in writer.parents())
    except psutil.Error:
        return False
