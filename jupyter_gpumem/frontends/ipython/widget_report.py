"""Build what the widget shows below its buttons."""

import time

from ...display.document import Block, Document, Text
from ...errors import GpumemError
from ...gpus import messages as gpu_messages
from ...holders.messages import holder_table
from ...machine import nvml_thread
from ...results.accounts import DeviceAccount
from ...results.cells import History
from ...results.diagnoses import Brief
from ...session.views import document_for
from ...tracking import own_account
from ...units import size
from .frontend import ShellFrontend

_NVML_SHARE = 0.1  # NVML gets this share of the search's time to answer.
_MOST_CELLS = 8
_MOST_HOLDERS = 6


def memory_report(frontend: ShellFrontend, search_seconds: float) -> Document:
    """The report has the time, because it outlasts its kernel."""
    blocks: list[Block] = [Text(f"As of {time.strftime('%d %b, %H:%M:%S')}", "muted")]
    blocks += _gpu_blocks(frontend, search_seconds * _NVML_SHARE)
    diagnosis = frontend.panel.state.diagnosis.current
    if diagnosis:
        blocks += document_for(Brief(diagnosis), frontend.wording).blocks
    warning = frontend.session.warner.current
    if warning:
        blocks.append(Text(warning.headline, "strong"))
        blocks += map(Text, warning.notes)
    blocks += _holder_blocks(frontend, search_seconds)
    cells = frontend.panel.state.recent_cells(_MOST_CELLS)
    if cells:
        blocks += document_for(History(tuple(cells)), frontend.wording).blocks
    return Document(blocks)


def _gpu_blocks(frontend: ShellFrontend, nvml_timeout: float) -> list[Block]:
    """Show the GPUs that this kernel uses, or all of them if it uses none."""
    accounts = own_account.devices(nvml_thread.read(nvml_timeout))
    if not accounts:
        return [Text(frontend.session.notices.given or "No GPU was found.")]
    used = [account for account in accounts if _is_used(account)]
    blocks: list[Block] = []
    for account in used or accounts:
        blocks += gpu_messages.card(account, frontend.wording)
    return blocks


def _is_used(account: DeviceAccount) -> bool:
    # An overhead of None means that there is a CUDA context of unknown size.
    has_context = account.overhead != 0
    return has_context or any((account.allocated, account.cached, account.parked))


def _holder_blocks(frontend: ShellFrontend, search_seconds: float) -> list[Block]:
    try:
        result = frontend.session.finder.find(seconds=search_seconds)
    except GpumemError as error:
        return [Text(str(error), "muted")]
    blocks: list[Block] = []
    if result.holders:
        blocks.append(Text("What holds the memory", "strong"))
        blocks.append(holder_table(result.holders[:_MOST_HOLDERS], frontend.wording))
    why = frontend.wording.mention("why")
    if not result.complete:
        untraced = size(result.unexplained)
        note = f"The search ran out of time with {untraced} left. Run {why} for a full search."
        blocks.append(Text(note, "muted"))
    elif len(result.holders) > _MOST_HOLDERS:
        blocks.append(Text(f"Run {why} for the full list.", "muted"))
    return blocks
