"""The notebook's part of the sidebar as plain ipywidgets, which every front end can show."""

import time
from collections.abc import Callable
from typing import Any

import ipywidgets

from ... import api
from ...actions import release
from ...errors import GpumemError
from ...render import cards, document_for, html
from ...render.document import Block, Document, Text
from ...render.holders import holder_table
from ...results.cells import History
from ...system import nvml_thread
from ...tracking import own_account
from .frontend import ShellFrontend
from .hooks import Hooks

_QUESTION_LASTS = 60  # seconds
_MOST_CELLS, _MOST_HOLDERS = 8, 6


class MemoryWidget:
    """Its `box` is the widget. Only the newest one follows the cells."""

    def __init__(self, frontend: ShellFrontend, hooks: Hooks) -> None:
        self._frontend, self._session, self._hooks = frontend, frontend.session, hooks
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
        hooks.on_change = self.refresh

    def refresh(self, seconds: float = 0.3) -> None:
        session, wording = self._session, self._frontend.wording
        accounts = own_account.devices(nvml_thread.read(min(seconds / 10, 1)))
        used = [each for each in accounts if each.allocated or each.cached] or accounts
        blocks: list[Block] = [block for each in used for block in cards.card(each, wording)]
        if not blocks:
            blocks.append(Text(session.notices.given or "No GPU is in sight."))
        if warning := session.warner.current:
            blocks += [Text(warning.headline, "strong"), *(Text(note) for note in warning.notes)]
        try:
            if found := session.finder.find(seconds=seconds).holders:
                blocks += [Text("Holders", "strong"), holder_table(found[:_MOST_HOLDERS], wording)]
        except GpumemError as error:
            blocks.append(Text(str(error), "muted"))
        if recent := [cell for cell in list(session.cells) if cell.devices][-_MOST_CELLS:]:
            blocks += document_for(History(tuple(recent)), wording).blocks
        self._view.value = html.render(Document(blocks))

    def _say(self, what: object = "", ask: Callable[[], None] | None = None) -> None:
        """Show a sentence or a result. With `ask`, offer to confirm that action."""
        if isinstance(what, str):
            self._message.value = what and html.render(Document([Text(what)]))
        else:
            self._message.value = html.render(document_for(what, self._frontend.wording))
        self._answers.layout.display = None if ask else "none"
        self._pending = (ask, self._hooks.cells_started, time.monotonic()) if ask else None

    def _offer_clean(self) -> None:
        if self._session.spans:
            self._say("A cell is running. Clean when it has finished.")
        else:
            self._say(api.clean(dry_run=True), ask=self._clean)

    def _offer_release(self) -> None:
        self._say(api.release(dry_run=True), ask=self._release)

    def _confirmed(self) -> None:
        if self._pending is None:
            return
        action, cells_started, asked = self._pending
        # A click waits behind a running cell, and may arrive when its question no longer holds.
        is_recent = time.monotonic() - asked < _QUESTION_LASTS
        if is_recent and cells_started == self._hooks.cells_started:
            action()
        else:
            self._say("Nothing was done: that question was out of date. Ask again.")

    def _clean(self) -> None:
        self._say(api.clean())
        self._session.refresh()
        self.refresh()

    def _release(self) -> None:
        self._say(release.plan(self._frontend.roots, dry_run=False))
        self._frontend.end_process_soon()


def _button(label: str, action: Callable[[], None], style: str = "") -> Any:
    button = ipywidgets.Button(description=label, button_style=style)
    button.on_click(lambda _: action())
    return button
