"""A kernel's answers to the sidebar's requests, and its widget. Sidebars of any version ask."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from ... import api
from ...display.document import Document
from ...errors import GpumemError
from ...interpreter.collector import first_use
from ...pytorch import moved
from ...results import as_json
from ...session.session import Session
from .panel_state import PanelState

if TYPE_CHECKING:
    from ...results.actions import Release

_MOST_HOLDERS = 30
_SEARCH_SECONDS = 3.0


class Widget(Protocol):
    """A view that follows the cells."""

    def before_cell(self) -> None: ...

    def after_cell(self, has_changed: bool) -> None: ...

    def retire(self, last_words: Document | None = None) -> None: ...


class _Reply:
    """Reaches the sidebar as the JSON form of a user expression."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def _repr_json_(self) -> Any:
        return self._data


class Panel:
    """The sidebar asks for the holders whenever the state's `revision` is not theirs."""

    def __init__(self, session: Session, shell: Any) -> None:
        self._frontend, self._session = session.frontend, session
        self.widget: Widget | None = None  # the one that follows the cells
        self.own_buttons: set[str] = set()  # A click on one of these widgets wakes nothing.
        self.has_run_since_the_keep = True  # any code that may have changed a variable
        self._kept: Release | None = None  # the keep that the sidebar has yet to confirm
        self._requests: dict[str, Callable[..., object]] = {
            "holders": self._refresh_holders,
            "preview": lambda: api.clean(dry_run=True),
            "clean": self._acting(api.clean),
            "variables": lambda: api.release(dry_run=True),
            "park": self._acting(api.park),
            "resume": self._acting(self.resume),
            "keep_preview": lambda: api.release(dry_run=True, keep=True),
            "keep": self._keep,
            "is_kept": self._confirm_the_keep,
            "restore": self._acting(self._restore),
            "discard": self._discard_the_keep,
        }
        self.state = PanelState(session, shell, list(self._requests))

    def answer(self, request: str, *arguments: str) -> _Reply:
        if request not in self._requests:
            return _Reply({"error": "The kernel's jupyter-gpumem is too old for that. Update it."})
        try:
            return _Reply(as_json(self._requests[request](*arguments)))
        except GpumemError as error:
            return _Reply({"error": str(error)})
        finally:
            self._session.refresh()

    def resume(self) -> object:
        """A button undoes only Park. What was offloaded was so on purpose."""
        with first_use():
            from ...move.resume import resume_among

        return resume_among(self._session.mover, moved.parked())

    def note_action(self) -> None:
        """Both panels follow a click in either."""
        self._session.refresh()
        self.state.note_action()
        if self.widget:
            self.widget.after_cell(has_changed=True)

    def retire_the_widget(self, last_words: Document | None = None) -> None:
        widget, self.widget = self.widget, None
        if widget:
            widget.retire(last_words)

    def _acting(self, action: Callable[..., object]) -> Callable[..., object]:
        """The reply has the report's words too."""

        def act(*arguments: str) -> object:
            result = action(*arguments)
            self.note_action()
            return {**as_json(result), "text": self._frontend.as_text(result)}

        return act

    def _keep(self) -> object:
        """The sidebar ends the kernel, once it has seen that no cell has run since. It asks the
        user about any loss itself."""
        self.has_run_since_the_keep = False
        self._kept = api.prepare_release(dry_run=False, keep=True, force=True)
        return self._kept

    def _discard_the_keep(self) -> dict[str, bool]:
        """The kernel goes on, so the file would wait for nothing."""
        if self._kept:
            from ...keep import keeping

            keeping.discard(self._kept)
        self._kept = None
        return {"is_kept": False}

    def _restore(self, path: str | None = None) -> object:
        """The button stands for the newest file that is waiting."""
        waiting = self._session.kept_files
        return api.restore(path or next(iter(waiting), None))

    def _confirm_the_keep(self) -> dict[str, bool]:
        """The sidebar's last request before the end."""
        if self.has_run_since_the_keep:
            return self._discard_the_keep()
        self.retire_the_widget()
        return {"is_kept": True}

    def _refresh_holders(self) -> dict[str, Any]:
        self._session.refresh()
        found = self._session.finder.find(seconds=_SEARCH_SECONDS)
        self.state.holders = {
            "revision": self.state.revision,
            "holders": as_json(found.holders[:_MOST_HOLDERS]),
            "unexplained": found.unexplained,
            "complete": found.complete,
        }
        self.state.publish()
        return self.state.holders
