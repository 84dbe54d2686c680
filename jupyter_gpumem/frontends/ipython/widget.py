"""The notebook's part of the sidebar as plain ipywidgets, which every front end can show."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets
from IPython.display import display

from ... import api
from ...display import html, text
from ...display.document import Document, Text
from ...errors import GpumemError
from ...keep.keeping import WouldLoseData
from ...pytorch import moved
from ...results.actions import Release, Skipped
from ...session.views import document_for
from . import widget_view
from .frontend import ShellFrontend

_QUESTION_LASTS = 60  # seconds
_RUNNING = "A cell is running. The figures follow when it ends, and a click waits until then."
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_WRAPPING = ".widget-html-content:has(> .gpumem) { min-width: 0; overflow-x: auto; }"
_NOTHING = {"text/plain": ""}

Action = Callable[[], None]


class _Box(ipywidgets.VBox):  # type: ignore[misc]
    """Where no widget can be shown, as in an export, its last state is."""

    plain: dict[str, str] = {}  # noqa: RUF012

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {**self.reference, **self.plain}

    @property
    def reference(self) -> dict[str, Any]:
        return {_WIDGET_VIEW: {"version_major": 2, "version_minor": 0, "model_id": self.model_id}}


class MemoryWidget:
    """Its `box` is the widget. Only the newest one follows the cells."""

    def __init__(self, frontend: ShellFrontend) -> None:
        self._frontend, self._session = frontend, frontend.session
        self._view, self._message = ipywidgets.HTML(), ipywidgets.HTML()
        self._status, self._answers = ipywidgets.HTML(), ipywidgets.HBox()
        self._question: tuple[int, float] | None = None  # the count of cells then, and the time
        self._live: Any = None  # the handles by which its two outputs are replaced
        self._copy: Any = None
        self._copy_class = f"gpumem-copy-{self._view.model_id}"
        self._resume = self._button("Resume", lambda: self._act(frontend.panel.resume))
        self._buttons = ipywidgets.HBox(
            [
                self._button("Clean", self._offer_clean),
                self._button("Park", lambda: self._act(api.park)),
                self._resume,
                self._button("Release", self._offer_release),
                self._button("Refresh", lambda: self._refresh(seconds=3)),
            ]
        )
        self.box = _Box([self._buttons, self._status, self._message, self._answers, self._view])
        self._refresh(seconds=1)
        frontend.panel.retire_the_widget()
        frontend.panel.widget = self

    def show(self) -> None:
        """JupyterLab shows an error for a widget whose kernel has gone, and not its plain form.
        So that is an output of its own, which the widget hides for as long as it lives."""
        self._live = display(self.box.reference | _NOTHING, raw=True, display_id=True)
        self._copy = display(self._plain_copy(), raw=True, display_id=True)

    def before_cell(self) -> None:
        self._status.value = _as_html(_RUNNING)

    def after_cell(self, has_changed: bool) -> None:
        """A cell can rename memory without changing it."""
        self._status.value = ""
        if has_changed or self._resume.disabled == bool(moved.parked()) or self._has_memory():
            self._refresh()

    def retire(self, last_words: Document | None = None) -> None:
        """Leave a state that needs no kernel."""
        if last_words:
            self._set(last_words)
        self.box.children = [self._view]
        if self._live:
            self._live.update(_NOTHING, raw=True)

    def _has_memory(self) -> bool:
        return bool(moved.parked()) or any(level.allocated for level in self._session.levels)

    def _refresh(self, seconds: float = 0.3) -> None:
        self._resume.disabled = not moved.parked()
        self._set(widget_view.view(self._frontend, seconds))

    def _set(self, document: Document) -> None:
        self.box.plain = {"text/html": html.render(document), "text/plain": text.render(document)}
        style = f"<style>.{self._copy_class} {{ display: none; }} {_WRAPPING}</style>"
        self._view.value = style + self.box.plain["text/html"]
        if self._copy:
            self._copy.update(self._plain_copy(), raw=True)

    def _plain_copy(self) -> dict[str, str]:
        plain = self.box.plain
        return plain | {"text/html": f'<div class="{self._copy_class}">{plain["text/html"]}</div>'}

    def _say(self, what: object = "", answers: dict[str, Action] | None = None) -> None:
        """Show a sentence or a result. With `answers`, ask which of those to do."""
        if isinstance(what, str):
            self._message.value = what and _as_html(what)
        else:
            self._message.value = html.render(document_for(what, self._frontend.wording))
        buttons = [self._answer(label, action) for label, action in (answers or {}).items()]
        self._answers.children = [*buttons, self._button("Cancel", self._say)] if answers else []
        self._question = (self._session.begun, time.monotonic()) if answers else None

    def _button(self, label: str, action: Action, style: str = "") -> Any:
        def on_click(_: object) -> None:
            try:
                action()
            except GpumemError as error:
                self._say(str(error))
            finally:
                self._status.value = ""

        button = ipywidgets.Button(description=label, button_style=style, layout={"width": "auto"})
        button.on_click(on_click)
        self._frontend.panel.own_buttons.add(button.model_id)
        return button

    def _answer(self, label: str, action: Action) -> Any:
        def if_still_asked() -> None:
            if self._question is None:  # a second click
                return
            cells, asked = self._question
            # A click waits behind a running cell, and may arrive when its question no longer holds.
            if time.monotonic() - asked < _QUESTION_LASTS and cells == self._session.begun:
                action()
            else:
                self._say("Nothing was done: that question was out of date. Ask again.")

        return self._button(label, if_still_asked, "danger")

    def _begin_work(self) -> None:
        if self._session.spans:  # a click can arrive while a cell awaits something
            raise GpumemError("A cell is running. Try again when it has finished.")
        self._status.value = _as_html("Working…")

    def _act(self, action: Callable[[], object]) -> None:
        self._begin_work()
        self._say(action())
        self._frontend.panel.note_action()

    def _offer_clean(self) -> None:
        self._begin_work()
        self._say(api.clean(dry_run=True), {"Confirm": lambda: self._act(api.clean)})

    def _offer_release(self) -> None:
        answers = {"Release and lose them all": self._release_and_lose_all}
        try:
            self._begin_work()
            forecast = api.release(dry_run=True, keep=True)
        except GpumemError as error:
            self._say(f"The variables cannot be kept. {error}", answers)
        else:
            self._say(forecast, {"Confirm": lambda: self._keep(forecast.lost), **answers})

    def _keep(self, accepted: Sequence[Skipped]) -> None:
        """The user has seen these losses, and is asked again about any other."""
        self._begin_work()
        try:
            result = api.prepare_release(
                False, keep=True, accepted={loss.name for loss in accepted}
            )
        except WouldLoseData as refusal:
            losses = refusal.losses
            reasons = [f"You lose `{loss.name}`: {loss.reason}." for loss in losses]
            self._say(" ".join(reasons), {"Keep the rest and release": lambda: self._keep(losses)})
        else:
            self._end(result)

    def _release_and_lose_all(self) -> None:
        self._end(api.prepare_release(dry_run=False, keep=False))

    def _end(self, result: Release) -> None:
        self._frontend.panel.retire_the_widget(document_for(result, self._frontend.wording))
        self._frontend.end_process_soon()


def _as_html(sentence: str) -> str:
    return html.render(Document([Text(sentence)]))
