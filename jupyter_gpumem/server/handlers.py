"""The three routes. Each needs the server's login and its authorizer's consent for kernels."""

import asyncio
import json
from typing import Any

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from ..actions import ending
from ..actions.kill import kill
from ..errors import GpumemError
from ..probes import processes
from ..results import as_json
from .cards import CardWatch
from .kernels import Kernels
from .overview import overview, owner_of


class _Handler(APIHandler):
    auth_resource = "kernels"

    def initialize(self, kernels: Kernels, cards: CardWatch) -> None:
        self.kernels, self.cards = kernels, cards

    def field(self, name: str, *types: type) -> Any:
        body = self.get_json_body()
        value = body.get(name) if isinstance(body, dict) else None
        if type(value) not in types:
            raise web.HTTPError(400, "The request needs %r, of type %s.", name, types[0].__name__)
        return value

    def reply(self, data: object, status: int = 200) -> None:
        self.set_status(status)
        self.finish(json.dumps(data))


class StateHandler(_Handler):
    _track_activity = False  # or an open sidebar would keep the server from being culled

    @web.authenticated
    @authorized
    async def get(self) -> None:
        kernels = await self.kernels.refresh()
        await self.cards.keep_fresh()
        self.reply(overview(self.cards, kernels, self.get_query_argument("kernel", None)))


class ReleaseHandler(_Handler):
    """Ends a kernel's descendants, which its restart or shutdown by the front end would miss."""

    @web.authenticated
    @authorized
    async def post(self) -> None:
        kernels = await self.kernels.refresh()
        kernel = kernels.get(self.field("kernel", str))
        if kernel is None:
            return self.reply({"message": "There is no such kernel."}, 404)
        await self.cards.keep_fresh()
        residents = self.cards.residents.processes
        process = processes.find(kernel.pid) if kernel.pid else None
        spared = {each.local_pid for each in residents if owner_of(each, kernels) is kernel}
        ended = await asyncio.to_thread(ending.end_descendants, process, spared) if process else []
        going = [each for each in residents if each.local_pid in {*ended, *spared}]
        self.reply({"ended": ended, "holding": [{"pid": p.pid, "bytes": p.bytes} for p in going]})


class KillHandler(_Handler):
    @web.authenticated
    @authorized
    async def post(self) -> None:
        pid, started = self.field("pid", int), self.field("started", float, int)
        await self.kernels.refresh()
        try:
            killed = await asyncio.to_thread(
                kill, pid, started=started, aliases=self.kernels.aliases(), read=self.cards.read
            )
        except GpumemError as error:
            return self.reply({"message": str(error)}, 409)
        self.reply(as_json(killed))
