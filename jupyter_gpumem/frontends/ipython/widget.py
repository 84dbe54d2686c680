"""Show the sidebar's notebook section as plain ipywidgets, which every front end can display."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import ipywidgets
from IPython.display import display

from ... import api
from ...display import html, text
from ...display.document import Block, Document, Text
from ...errors import GpumemError
from ...gpus import messages as gpu_messages
from ...holders.messages import holder_table
from ...keep.keeping import WouldLoseData
from ...machine import nvml_thread
from ...pytorch import moved, spilled
from ...results.accounts import DeviceAccount
from ...results.actions import Release, Skipped
from ...results.cells import History
from ...results.diagnoses import Brief
from ...session.views import document_for
from ...tracking import own_account
from ...units import size
from .frontend import ShellFrontend

# These are in seconds. The search after a cell is the shortest, because it delays the next cell.
_SEARCH_AFTER_A_CELL = 0.3
_SEARCH_AT_FIRST = 1.0
_SEARCH_ON_REFRESH = 3.0
_QUESTION_TIMEOUT = 60
_NVML_SHARE = 0.1  # NVML gets this share of the search's time to answer.

_MAX_CELLS = 8
_MAX_HOLDERS = 6

_WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
_SCROLLING_CSS = ".widget-html-content:has(> .gpumem) { min-width: 0; overflow-x: auto; }"
_EMPTY_OUTPUT = {"text/plain": ""}

Action = Callable[[], None]


class _Question(NamedTuple):
    """When the open question was asked."""

    cells_begun: int
    time: float


class _Box(ipywidgets.VBox):  # type: ignore[misc]
    """A box that shows its last contents where widgets do not work, as in an export."""

    static_view: dict[str, str] = {}  # noqa: RUF012

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {**self.live_view, **self.static_view}

    @property
    def live_view(self) -> dict[str, Any]:
        reference = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        return {_WIDGET_MIME_TYPE: reference}


class MemoryWidget:
    """Keep `box`, which is the ipywidget, up to date. A new widget retires the one before it."""

    def __init__(self, frontend: ShellFrontend) -> None:
        self._frontend = frontend
        self._session = frontend.session
        self._question: _Question | None = None
        # `show` sets these handles, through which its two outputs are replaced.
        self._live_output: Any = None
        self._static_output: Any = None

        self._status = ipywidgets.HTML()
        self._message = ipywidgets.HTML()
        self._answers = ipywidgets.HBox()
        self._report = ipywidgets.HTML()
        self._static_css_class = f"gpumem-copy-{self._report.model_id}"
        self._resume = self._button("Resume", lambda: self._run(frontend.panel.resume))
        buttons = ipywidgets.HBox(
            [
                self._button("Clean", self._offer_clean),
                self._button("Park", lambda: self._run(api.park)),
                self._resume,
                self._button("Release", self._offer_release),
                self._button("Refresh", lambda: self._refresh(_SEARCH_ON_REFRESH)),
            ]
        )
        self.box = _Box([buttons, self._status, self._message, self._answers, self._report])
        self._refresh(_SEARCH_AT_FIRST)
        frontend.panel.retire_the_widget()
        frontend.panel.widget = self

    def show(self) -> None:
        """Display the widget, and a static copy that the widget hides for as long as it works.

        The copy is an output of its own because JupyterLab shows an error, and not the fallback,
        for a widget whose kernel has ended.
        """
        self._live_output = display(self.box.live_view | _EMPTY_OUTPUT, raw=True, display_id=True)
        self._static_output = display(self._static_copy(), raw=True, display_id=True)

    def before_cell(self) -> None:
        self._set_status("A cell is running. The figures and the buttons wait until it ends.")

    def after_cell(self, has_changed: bool) -> None:
        self._status.value = ""
        # A cell can rename tensors and leave memory as it is.
        may_have_renamed = any(level.allocated for level in self._session.levels)
        can_or_could_resume = _can_resume() or not self._resume.disabled
        if has_changed or may_have_renamed or can_or_could_resume:
            self._refresh(_SEARCH_AFTER_A_CELL)

    def retire(self, last_words: Document | None = None) -> None:
        """Remove the buttons, and leave a view that needs no kernel."""
        if last_words:
            self._set_report(last_words)
        self.box.children = [self._report]
        if self._live_output:
            self._live_output.update(_EMPTY_OUTPUT, raw=True)

    def _refresh(self, search_seconds: float) -> None:
        self._resume.disabled = not _can_resume()
        self._set_report(_memory_report(self._frontend, search_seconds))

    def _set_report(self, document: Document) -> None:
        markup = html.render(document)
        self.box.static_view = {"text/html": markup, "text/plain": text.render(document)}
        style = f"<style>.{self._static_css_class} {{ display: none; }} {_SCROLLING_CSS}</style>"
        self._report.value = style + markup
        if self._static_output:
            self._static_output.update(self._static_copy(), raw=True)

    def _static_copy(self) -> dict[str, str]:
        view = self.box.static_view
        markup = f'<div class="{self._static_css_class}">{view["text/html"]}</div>'
        return view | {"text/html": markup}

    def _set_status(self, sentence: str) -> None:
        self._status.value = html.render(_paragraphs(sentence))

    def _document(self, result: object) -> Document:
        return document_for(result, self._frontend.wording)

    def _say(self, message: Document) -> None:
        self._dismiss()
        self._message.value = html.render(message)

    def _ask(self, message: Document, answers: dict[str, Action]) -> None:
        self._message.value = html.render(message)
        buttons = []
        for label, action in answers.items():
            buttons.append(self._button(label, partial(self._answer, action), "danger"))
        self._answers.children = [*buttons, self._button("Cancel", self._dismiss)]
        self._question = _Question(self._session.begun, time.monotonic())

    def _dismiss(self) -> None:
        self._message.value = ""
        self._answers.children = []
        self._question = None

    def _button(self, label: str, action: Action, style: str = "") -> Any:
        def on_click(_: object) -> None:
            try:
                action()
            except GpumemError as error:
                self._say(_paragraphs(str(error)))
            finally:
                self._status.value = ""

        button = ipywidgets.Button(description=label, button_style=style, layout={"width": "auto"})
        button.on_click(on_click)
        self._frontend.panel.own_buttons.add(button.model_id)
        return button

    def _answer(self, action: Action) -> None:
        """A click waits behind a running cell, so its question may be outdated when it arrives."""
        if self._question is None:  # This is the second click of a double click.
            return
        if self._question.cells_begun != self._session.begun:
            raise GpumemError("Nothing was done, because a cell has run since. Please start again.")
        if time.monotonic() - self._question.time >= _QUESTION_TIMEOUT:
            raise GpumemError(
                "Nothing was done, because the question was over a minute old. Please start again."
            )
        action()

    def _begin_work(self) -> None:
        if self._session.spans:  # A click can arrive while a cell awaits something.
            raise GpumemError("A cell is running. Try again when it has finished.")
        self._set_status("Working…")

    def _run(self, action: Callable[[], object]) -> None:
        self._begin_work()
        self._say(self._document(action()))
        self._frontend.panel.note_action()

    def _offer_clean(self) -> None:
        self._begin_work()
        preview = api.clean(dry_run=True)
        self._ask(self._document(preview), {"Confirm": lambda: self._run(api.clean)})

    def _offer_release(self) -> None:
        without_keeping = {"Release and lose all variables": self._release_without_keeping}
        try:
            self._begin_work()
            preview = api.release(dry_run=True, keep=True)
        except GpumemError as error:
            self._ask(_paragraphs(f"Your variables cannot be kept. {error}"), without_keeping)
        else:
            with_keeping = {"Confirm": lambda: self._keep_and_release(preview.lost)}
            self._ask(self._document(preview), with_keeping | without_keeping)

    def _keep_and_release(self, accepted_losses: Sequence[Skipped]) -> None:
        """Ask again if a variable would be lost that the user has not been told about."""
        self._begin_work()
        accepted = {loss.name for loss in accepted_losses}
        try:
            result = api.prepare_release(dry_run=False, keep=True, accepted=accepted)
        except WouldLoseData as refusal:
            self._ask_about_losses(refusal.losses)
        else:
            self._end_the_kernel(result)

    def _ask_about_losses(self, losses: Sequence[Skipped]) -> None:
        sentences = []
        for loss in losses:
            sentences.append(f"`{loss.name}` cannot be kept, because {loss.reason.rstrip('.')}.")
        answers = {"Keep the rest and release": lambda: self._keep_and_release(losses)}
        self._ask(_paragraphs(*sentences), answers)

    def _release_without_keeping(self) -> None:
        self._end_the_kernel(api.prepare_release(dry_run=False, keep=False))

    def _end_the_kernel(self, result: Release) -> None:
        self._frontend.panel.retire_the_widget(self._document(result))
        self._frontend.end_process_soon()


def _paragraphs(*sentences: str) -> Document:
    return Document([Text(sentence) for sentence in sentences])


def _memory_report(frontend: ShellFrontend, search_seconds: float) -> Document:
    """Build everything below the buttons. It has the time, because it outlasts its kernel."""
    blocks: list[Block] = [Text(f"As of {time.strftime('%d %b, %H:%M:%S')}", "muted")]
    blocks += _gpu_blocks(frontend, search_seconds * _NVML_SHARE)
    diagnosis = frontend.panel.state.diagnosis
    if diagnosis:
        blocks += document_for(Brief(diagnosis), frontend.wording).blocks
    warning = frontend.session.warner.current
    if warning:
        blocks.append(Text(warning.headline, "strong"))
        blocks += _paragraphs(*warning.notes).blocks
    blocks += _holder_blocks(frontend, search_seconds)
    cells = frontend.panel.state.recent_cells(_MAX_CELLS)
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


def _can_resume() -> bool:
    return moved.has_parked() or spilled.total_bytes() > 0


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
        blocks.append(holder_table(result.holders[:_MAX_HOLDERS], frontend.wording))
    why = frontend.wording.mention("why")
    if not result.complete:
        untraced = size(result.unexplained)
        note = f"The search ran out of time with {untraced} left. Run {why} for a full search."
        blocks.append(Text(note, "muted"))
    elif len(result.holders) > _MAX_HOLDERS:
        blocks.append(Text(f"Run {why} for the full list.", "muted"))
    return blocks
