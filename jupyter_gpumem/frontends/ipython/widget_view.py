"""What the widget shows, apart from its buttons."""

import time
from collections.abc import Iterator

from ...display.document import Block, Document, Text
from ...errors import GpumemError
from ...gpus import messages
from ...holders.messages import holder_table
from ...machine import nvml_thread
from ...results.cells import History
from ...results.diagnoses import Brief
from ...session.views import document_for
from ...tracking import own_account
from ...units import size
from .frontend import ShellFrontend

_MOST_CELLS, _MOST_HOLDERS = 8, 6


def view(frontend: ShellFrontend, seconds: float) -> Document:
    """It says when it was true, since it stays on the page after its kernel has gone."""
    session, wording = frontend.session, frontend.wording
    accounts = own_account.devices(nvml_thread.read(min(seconds / 10, 1)))
    used = [
        c for c in accounts if c.allocated or c.cached or c.parked or c.overhead != 0
    ] or accounts
    blocks: list[Block] = [Text(f"As of {time.strftime('%d %b, %H:%M:%S')}", "muted")]
    blocks += [block for each in used for block in messages.card(each, wording)]
    if not used:
        blocks.append(Text(session.notices.given or "No GPU is in sight."))
    if diagnosis := frontend.panel.state.diagnosis:
        blocks += document_for(Brief(diagnosis), wording).blocks
    if warning := session.warner.current:
        blocks += [Text(warning.headline, "strong"), *(Text(note) for note in warning.notes)]
    try:
        blocks += _holders(frontend, seconds)
    except GpumemError as error:
        blocks.append(Text(str(error), "muted"))
    if recent := [cell for cell in list(session.cells) if cell.devices][-_MOST_CELLS:]:
        blocks += document_for(History(tuple(recent)), wording).blocks
    return Document(blocks)


def _holders(frontend: ShellFrontend, seconds: float) -> Iterator[Block]:
    found, why = frontend.session.finder.find(seconds=seconds), frontend.wording.mention("why")
    if found.holders:
        yield Text("Holders", "strong")
        yield holder_table(found.holders[:_MOST_HOLDERS], frontend.wording)
    if not found.complete:
        yield Text(f"{size(found.unexplained)} was not traced in time: see {why}.", "muted")
    elif len(found.holders) > _MOST_HOLDERS:
        yield Text(f"{why} lists them all.", "muted")
