"""The three routes. Each needs the server's login and its authorizer's consent for kernels."""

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
from .gpu_watch import CardWatch
from .kernels import Kernels
from .overview import overview, owner_of

Body = TypeVar("Body", bound=msgspec.Struct)


class _ReleaseBody(msgspec.Struct):
    kernel: str


class _KillBody(msgspec.Struct):
    pid: Annotated[int, msgspec.Meta(ge=0, le=2**32)]
    started: Annotated[float, msgspec.Meta(ge=0, le=2**40)]


class _Handler(APIHandler):
    auth_resource = "kernels"

    def initialize(self, kernels: Kernels, cards: CardWatch) -> None:
        self.kernels, self.cards = kernels, cards

    def body_as(self, expected: type[Body]) -> Body:
        try:
            return msgspec.json.decode(self.request.body, type=expected)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise web.HTTPError(400, f"Invalid request: {error}") from None

    def reply(self, data: object, status: int = 200) -> None:
        self.set_status(status)
        self.finish(json.dumps(data))


class StateHandler(_Handler):
    """All that the sidebar shows."""

    _track_activity = False  # or an open sidebar would keep the server from being culled

    @web.authenticated
    @authorized
    async def get(self) -> None:
        kernels = await self.kernels.refresh()
        await self.cards.keep_fresh()
        self.reply(overview(self.cards, kernels, self.get_query_argument("kernel", None)))


class ReleaseHandler(_Handler):
    """Ends a kernel's descendants, which its restart or shutdown would miss. Detached jobs stay."""

    @web.authenticated
    @authorized
    async def post(self) -> None:
        kernels = await self.kernels.refresh()
        kernel = kernels.get(self.body_as(_ReleaseBody).kernel)
        if kernel is None:
            return self.reply({"message": "There is no such kernel."}, 404)
        await self.cards.keep_fresh()
        residents = self.cards.residents.processes
        process = processes.find(kernel.pid) if kernel.pid else None
        spared = {each.local_pid for each in residents if owner_of(each, kernels) is kernel}
        ended: list[int] = []
        jobs: tuple[DetachedJob, ...] = ()
        if process:
            ended = await asyncio.to_thread(terminate.end_descendants, process, spared)
            family = await asyncio.to_thread(lineage.family, process)
            jobs = release.detached_jobs(family, process.pid)
        going = [each for each in residents if each.local_pid in {*ended, *spared}]
        holding = [{"pid": resident.pid, "bytes": resident.bytes} for resident in going]
        self.reply({"ended": ended, "holding": holding, "detached": as_json(jobs)})


class KillHandler(_Handler):
    """Ends a process, if it is still the one that the user was shown."""

    @web.authenticated
    @authorized
    async def post(self) -> None:
        body = self.body_as(_KillBody)
        await self.kernels.refresh()
        try:
            killed = await asyncio.to_thread(
                kill,
                body.pid,
                TERMINAL,
                started=body.started,
                aliases=self.kernels.aliases(),
                read=self.cards.read,
            )
        except GpumemError as error:
            return self.reply({"message": str(error)}, 409)
        self.reply(as_json(killed))
