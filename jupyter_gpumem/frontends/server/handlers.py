"""The three routes. Each requires a login, and the authorizer's permission for kernels."""

import asyncio
import json
from typing import Annotated, TypeVar

import msgspec
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from ...errors import GpumemError
from ...gpus.kill import kill
from ...keep import release
from ...machine import lineage, processes, terminate
from ...results import as_json
from ...results.actions import DetachedJob
from ...session.wording import TERMINAL
from .gpu_watch import GpuWatch
from .kernels import Kernels
from .overview import overview

Body = TypeVar("Body", bound=msgspec.Struct)


class _ReleaseBody(msgspec.Struct):
    kernel: str


class _KillBody(msgspec.Struct):
    pid: Annotated[int, msgspec.Meta(ge=0, le=2**32)]
    started: Annotated[float, msgspec.Meta(ge=0, le=2**40)]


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
        self.reply(overview(self.gpus, self.kernels, current))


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
