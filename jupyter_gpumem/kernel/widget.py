"""The notebook's part of the sidebar as plain ipywidgets, which every front end can show."""

import time
from collections.abc import Callable
from typing import Any

import ipywidgets

from .. import api
from ..actions import release
from ..errors import GpumemError
from ..holders.report import find_holders
from ..ledger import own_account
from ..ledger.history import History
from ..probes import nvml_thread
from ..views import cards, cells, holders, html
from ..views.document import Block, Document, Text
from .tracker import Tracker

_QUESTION_LASTS = 60  # seconds
_MOST_CELLS, _MOST_HOLDERS = 8, 6


class MemoryWidget:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._view, self._message = ipywidgets.HTML(), ipywidgets.HTML()
        self._pending: tuple[Callable[[], None], int, float] | None = None
        self._confirm = _button("Confirm", self._confirmed, "danger")
        self._answers = ipywidgets.HBox([self._confirm, _button("Cancel", lambda: self._say())])
        buttons = [
            _button("Clean", self._offer_clean),
            _button("Release", self._offer_release),
            _button("Refresh", lambda: self.refresh(seconds=3)),
        ]
        self.box = ipywidgets.VBox(
            [ipywidgets.HBox(buttons), self._message, self._answers, self._view]
        )
        self._say()
        self.refresh(seconds=1)
        tracker.on_change = self.refresh  # only the newest widget follows the cells

    def refresh(self, seconds: float = 0.1) -> None:
        tracker = self._tracker
        accounts = own_account.devices(nvml_thread.read(min(seconds / 3, 1)))
        used = [each for each in accounts if each.allocated or each.cached] or accounts
        blocks: list[Block] = [block for each in used for block in cards.card(each)]
        blocks += [] if blocks else [Text(tracker.notices.said or "No GPU is in sight.")]
        if warning := tracker.gpu.alerts.current:
            blocks += [Text(warning.headline, "strong"), *map(Text, warning.notes)]
        try:
            found = find_holders(tracker.shell, tracker.gpu.origins, seconds=seconds).holders
        except GpumemError as error:
            blocks.append(Text(str(error), "muted"))
        else:
            if found:
                blocks += [Text("Holders", "strong"), holders.holder_table(found[:_MOST_HOLDERS])]
        if recent := [cell for cell in tracker.cells if cell.devices][-_MOST_CELLS:]:
            blocks += cells.history(History(tuple(recent))).blocks
        self._view.value = html.render(Document(blocks))

    def _say(self, document: Document | None = None, ask: Callable[[], None] | None = None) -> None:
        self._message.value = html.render(document) if document else ""
        self._answers.layout.display = None if ask else "none"
        self._pending = (ask, self._tracker.cells_started, time.monotonic()) if ask else None

    def _offer_clean(self) -> None:
        if self._tracker.running:
            self._say(Document([Text("A cell is running. Clean when it has finished.")]))
        else:
            self._say(holders.reclaimed(api.clean(dry_run=True)), ask=self._clean)

    def _offer_release(self) -> None:
        self._say(cards.release(api.release(dry_run=True)), ask=self._release)

    def _confirmed(self) -> None:
        if self._pending is None:
            return
        action, cells_started, asked = self._pending
        # A click waits behind a running cell, and may arrive when its question no longer holds.
        if (
            cells_started == self._tracker.cells_started
            and time.monotonic() - asked < _QUESTION_LASTS
        ):
            action()
        else:
            self._say(
                Document([Text("Nothing was done: that question was out of date. Ask again.")])
            )

    def _clean(self) -> None:
        self._say(holders.reclaimed(api.clean()))
        self._tracker.gpu.catch_up()
        self.refresh()

    def _release(self) -> None:
        self._say(cards.release(release.plan(self._tracker.shell, dry_run=False)))
        release.carry_out(self._tracker.shell)


def _button(label: str, action: Callable[[], None], style: str = "") -> Any:
    button = ipywidgets.Button(description=label, button_style=style)
    button.on_click(lambda _: action())
    return button
