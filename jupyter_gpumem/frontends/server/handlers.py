"""The routes. Each requires a login, and the authorizer's permission for kernels."""

import asyncio
import json
from typing import Annotated, Any, TypeVar

import msgspec
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from ...errors import GpumemError
from ...gpus.kill import kill
from ...keep import files, release
from ...machine import lineage, processes, terminate
from ...results import as_json
from ...results.actions import DetachedJob
from ...session.wording import TERMINAL
from . import kept
from .gpu_watch import GpuWatch
from .kernels import Kernel, Kernels
from .overview import overview

Body = TypeVar("Body", bound=msgspec.Struct)


class _ReleaseBody(msgspec.Struct):
    kernel: str


class _KillBody(msgspec.Struct):
    pid: Annotated[int, msgspec.Meta(ge=0, le=2**32)]
    started: Annotated[float, msgspec.Meta(ge=0, le=2**40)]


class _DiscardBody(msgspec.Struct):
    path: str
    notebook: str = ""
    kernel: str = ""


class _Handler(APIHandler):
    auth_resource = "kernels"

    def initialize(self, kernels: Kernels, gpus: GpuWatch) -> None:
        self.kernels = kernels
        self.gpus = gpus

    def decode_body(self, schema: type[Body]) -> Body:
        try:
            return msgspec.json.decode(self.request.body, type=schema)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise web.HTTPError(400, f"Invalid request: {error}") from None

    def waiting_files(self, notebook: str, kernel: Kernel | None) -> list[kept.Listed]:
        """This reads a folder that may be slow, so it is for a thread."""
        if kernel and not notebook:
            notebook = kernel.path or ""
        return kept.waiting_files(self.kernels.root, notebook, kernel)

    def reply(self, data: object, status: int = 200) -> None:
        self.set_status(status)
        self.finish(json.dumps(msgspec.to_builtins(data)))


class StateHandler(_Handler):
    """Return everything that the sidebar shows."""

    # An open sidebar would keep the server from being culled if its requests counted as activity.
    _track_activity = False

    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self.kernels.refresh()
        await self.gpus.keep_fresh()
        current = self.kernels.by_id.get(self.get_query_argument("kernel", ""))
        notebook = self.get_query_argument("notebook", "")
        entries = await asyncio.to_thread(self._kept_entries, notebook, current)
        self.reply({**overview(self.gpus, self.kernels, current), "kept": entries})

    def _kept_entries(self, notebook: str, kernel: Kernel | None) -> list[dict[str, Any]]:
        return [kept.entry(listed) for listed in self.waiting_files(notebook, kernel)]


class DiscardHandler(_Handler):
    """Delete a file of kept variables, if it is one of those that wait for this notebook."""

    @web.authenticated
    @authorized
    async def post(self) -> None:
        body = self.decode_body(_DiscardBody)
        await self.kernels.refresh()
        kernel = self.kernels.by_id.get(body.kernel)
        waiting = await asyncio.to_thread(self.waiting_files, body.notebook, kernel)
        file = next((file for file, _ in waiting if str(file.path) == body.path), None)
        if file is None:
            self.reply({"message": "That file no longer waits for this notebook."}, 404)
            return
        try:
            await asyncio.to_thread(files.delete, file)
        except OSError as error:
            self.reply({"message": f"Cannot delete {file.path}: {error.strerror}."}, 409)
        else:
            self.reply({"bytes": file.bytes})


class ReleaseHandler(_Handler):
    """End a kernel's descendants, which a restart or a shutdown would miss.

    Detached jobs go on running. The sidebar ends the kernel itself, through Jupyter's own routes.
    """

    @web.authenticated
    @authorized
    async def post(self) -> None:
        await self.kernels.refresh()
        kernel = self.kernels.by_id.get(self.decode_body(_ReleaseBody).kernel)
        if kernel is None:
            self.reply({"message": "That kernel is no longer running."}, 404)
            return
        await self.gpus.keep_fresh()
        residents = self.gpus.residents.processes
        own_pids = {entry.local_pid for entry in self.kernels.entries_of(kernel, residents)}

        ended: list[int] = []
        jobs: tuple[DetachedJob, ...] = ()
        process = processes.find(kernel.pid) if kernel.pid else None
        if process:
            ended = await asyncio.to_thread(terminate.end_descendants, process, own_pids)
            family = await asyncio.to_thread(lineage.family, process)
            jobs = release.detached_jobs(family, process.pid)

        # The sidebar counts these bytes as freed once NVML no longer lists their processes.
        holding = []
        for resident in residents:
            if resident.local_pid in ended or resident.local_pid in own_pids:
                holding.append({"pid": resident.pid, "bytes": resident.bytes})
        self.reply({"ended": ended, "holding": holding, "detached": as_json(jobs)})


class KillHandler(_Handler):
    """End a process, if it is still the one that the user was shown."""

    @web.authenticated
    @authorized
    async def post(self) -> None:
        body = self.decode_body(_KillBody)
        await self.kernels.refresh()
        try:
            killed = await asyncio.to_thread(
                kill,
                body.pid,
                TERMINAL,
                started=body.started,
                aliases=self.kernels.aliases(),
                read=self.gpus.read,
            )
        except GpumemError as error:
            self.reply({"message": str(error)}, 409)
        else:
            self.reply(as_json(killed))
