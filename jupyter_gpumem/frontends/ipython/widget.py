"""Show the sidebar's notebook section as plain ipywidgets, which every front end can display."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import ipywidgets
from IPython.display import display

from ... import api
from ...display import html, text
from ...display.document import Code, Document, Text
from ...errors import GpumemError
from ...interpreter.collector import first_use
from ...keep.keeping import WouldLoseData
from ...pytorch import moved, spilled
from ...results.actions import Release, Skipped
from ...results.diagnoses import Explanation
from ...session.views import document_for
from .frontend import ShellFrontend
from .widget_report import memory_report

# These are in seconds. The search after a cell is the shortest, because it delays the next cell.
_SEARCH_AFTER_A_CELL = 0.3
_SEARCH_AT_FIRST = 1.0
_SEARCH_ON_REFRESH = 3.0
_QUESTION_TIMEOUT = 60

_WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
_SCROLLING_CSS = ".widget-html-content:has(> .gpumem) { min-width: 0; overflow-x: auto; }"
_EMPTY_OUTPUT = {"text/plain": ""}

Action = Callable[[], None]


class _Answer(NamedTuple):
    """One button under a question."""

    label: str
    action: Action
    style: str = "primary"  # This is one of the button styles of ipywidgets.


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
        self._diagnosis: Explanation | None = None  # The Fix button is for this one.
        self._is_fixed = False
        # `show` sets these handles, through which its two outputs are replaced.
        self._live_output: Any = None
        self._static_output: Any = None

        self._status = ipywidgets.HTML()
        self._message = ipywidgets.HTML()
        self._answers = ipywidgets.HBox()
        self._fixing = ipywidgets.HBox()  # This has the Fix button, and then its report.
        self._report = ipywidgets.HTML()
        self._static_css_class = f"gpumem-copy-{self._report.model_id}"
        self._resume = self._button("Resume", lambda: self._run(self._bring_back))
        buttons = ipywidgets.HBox(
            [
                self._button("Clean", self._offer_clean),
                self._button("Park", lambda: self._run(api.park)),
                self._resume,
                self._button("Release", self._offer_release),
                self._button("Refresh", lambda: self._refresh(_SEARCH_ON_REFRESH)),
            ]
        )
        self.box = _Box(
            [buttons, self._status, self._message, self._answers, self._fixing, self._report]
        )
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
        self._drop_the_last_report()
        self._set_status("A cell is running. The figures and the buttons wait until it ends.")

    def after_cell(self, has_changed: bool) -> None:
        self._status.value = ""
        # A cell can rename tensors and leave memory as it is.
        may_have_renamed = any(level.allocated for level in self._session.levels)
        can_or_could_resume = _can_resume() or not self._resume.disabled
        has_news = has_changed or self._diagnosis is not self._open_diagnosis
        if has_news or may_have_renamed or can_or_could_resume:
            self._refresh(_SEARCH_AFTER_A_CELL)

    def after_action(self) -> None:
        self._drop_the_last_report()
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
        self._follow_the_diagnosis()
        self._set_report(memory_report(self._frontend, search_seconds))

    @property
    def _open_diagnosis(self) -> Explanation | None:
        return self._frontend.panel.state.diagnosis.current

    def _follow_the_diagnosis(self) -> None:
        diagnosis = self._open_diagnosis
        if diagnosis is self._diagnosis:
            return
        self._diagnosis = diagnosis
        self._is_fixed = False
        self._fixing.children = []
        if diagnosis and diagnosis._can_be_fixed:
            fix = partial(self._fix, diagnosis.cell)
            self._fixing.children = [self._button("Fix", fix, "primary")]

    def _drop_the_last_report(self) -> None:
        """What an action has reported may no longer be true. An open question stays."""
        if self._question is None:
            self._dismiss()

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

    def _ask(self, message: Document, *answers: _Answer) -> None:
        self._message.value = html.render(message)
        buttons = []
        for label, action, style in answers:
            buttons.append(self._button(label, partial(self._answer, action), style))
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
        result = action()
        self._frontend.panel.note_action()
        self._say(self._document(result))

    def _bring_back(self) -> object:
        """What was offloaded may be making room, so it returns only when nothing else is away."""
        if moved.has_parked() or spilled.total_bytes():
            return self._frontend.panel.resume()
        return api.resume()

    def _fix(self, count: int | None) -> None:
        """A widget cannot add a cell to the notebook, so it shows the corrected one."""
        with first_use():
            from ...diagnosis import fix, messages

        if self._is_fixed:  # This is the second click of a double click.
            return
        self._begin_work()
        result = self._frontend.panel.fix(count, dry_run=False)
        self._is_fixed = True
        blocks = list(self._document(result).blocks)
        if result.cells and result._is_new:
            corrected = fix.as_one_cell(result.cells)
            self._frontend.panel.state.diagnosis.note_correction(corrected)
            blocks += [Text(messages.PASTE_THIS, "muted"), Code(corrected)]
        self._fixing.children = [ipywidgets.HTML(html.render(Document(blocks)))]

    def _offer_clean(self) -> None:
        self._begin_work()
        preview = api.clean(dry_run=True)
        self._ask(self._document(preview), _Answer("Confirm", lambda: self._run(api.clean)))

    def _offer_release(self) -> None:
        without_keeping = _Answer(
            "Release and lose all variables", self._release_without_keeping, "danger"
        )
        try:
            self._begin_work()
            preview = api.release(dry_run=True, keep=True)
        except GpumemError as error:
            self._ask(_paragraphs(f"Your variables cannot be kept. {error}"), without_keeping)
        else:
            with_keeping = _Answer("Keep and release", lambda: self._keep_and_release(preview.lost))
            self._ask(self._document(preview), with_keeping, without_keeping)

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
        answer = _Answer(
            "Keep the rest and release", lambda: self._keep_and_release(losses), "warning"
        )
        self._ask(_paragraphs(*sentences), answer)

    def _release_without_keeping(self) -> None:
        self._end_the_kernel(api.prepare_release(dry_run=False, keep=False))

    def _end_the_kernel(self, result: Release) -> None:
        self._frontend.panel.retire_the_widget(self._document(result))
        self._frontend.end_process_soon()


def _can_resume() -> bool:
    return bool(moved.entries()) or spilled.total_bytes() > 0


def _paragraphs(*sentences: str) -> Document:
    return Document([Text(sentence) for sentence in sentences])
