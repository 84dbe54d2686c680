"""Answer the sidebar's requests, and keep the sidebar and the widget in step."""

from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, cast

from ... import api
from ...display.document import Document
from ...errors import GpumemError
from ...interpreter.collector import first_use
from ...interpreter.objects import is_a
from ...pytorch import moved
from ...results import as_json
from ...session.session import Session
from .publisher import PanelState

if TYPE_CHECKING:
    from ...results.actions import Release, Restored
    from ...results.diagnoses import Fixed
    from .corrections import Correction

_SEARCH_SECONDS = 3.0
_UNKNOWN_REQUEST = (
    "The sidebar and this kernel have different versions of jupyter-gpumem. "
    "Upgrade it in the server's environment and in the kernel's, and restart both."
)
_STILL_PARKED = "The tensors are still parked. Make room on that GPU, and try again."
_OUTDATED_DIAGNOSIS = (
    "Nothing was done, because this diagnosis is out of date. Run the cell again for a new one."
)


class Widget(Protocol):
    """A view that is updated around each cell."""

    def before_cell(self) -> None: ...

    def after_cell(self, has_changed: bool) -> None: ...

    def after_action(self) -> None: ...

    def retire(self, last_words: Document | None = None) -> None: ...


class _Reply:
    """The sidebar evaluates a user expression, and receives this object's JSON form."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def _repr_json_(self) -> Any:
        return self._data


class Panel:
    """The kernel's side of the sidebar and of the widget."""

    def __init__(self, session: Session, shell: Any) -> None:
        self.state = PanelState(session, shell)
        self.widget: Widget | None = None  # Only the newest widget is updated.
        self.own_buttons: set[str] = set()  # A click on these does not resume parked tensors.
        self.has_run_since_the_keep = True  # If code has run, the kept variables may be outdated.
        self._session = session
        self._unconfirmed_keep: Release | None = None
        self._requests: dict[str, Callable[..., object]] = {
            "holders": self._search_for_holders,
            "preview": lambda: api.clean(dry_run=True),
            "clean": lambda: self._report(api.clean()),
            "park": lambda: self._report(api.park()),
            "resume": lambda: self._report(self.resume()),
            "keep_preview": self._preview_a_keep,
            "keep": self._keep,
            "is_kept": self._confirm_the_keep,
            "discard": self._discard_the_keep,
            "restore": lambda path=None: self._restore(path, replace=False),
            "replace": lambda path: self._restore(path, replace=True),
            "fix_preview": lambda count: self._correction(int(count), dry_run=True),
            "fix": lambda count: self._correction(int(count), dry_run=False),
        }

    def answer(self, request: str, *arguments: str) -> _Reply:
        if request not in self._requests:
            return _Reply({"error": _UNKNOWN_REQUEST})
        try:
            return _Reply(as_json(self._requests[request](*arguments)))
        except GpumemError as error:
            return _Reply({"error": str(error)})
        finally:
            self._session.refresh()

    def resume(self) -> object:
        """Bring back what is parked or spilled. Tensors that the user offloaded stay on the CPU."""
        with first_use():
            from ...move.placing import NoRoom
            from ...move.resume import resume_among, with_spilled

        mover = self._session.mover
        try:
            return with_spilled(resume_among(mover, moved.parked()), mover)
        except NoRoom as error:
            raise NoRoom(f"{error} {_STILL_PARKED}") from None

    def fix(self, count: int | None, dry_run: bool) -> "Fixed":
        """Carry out the first remedy for the cell with this count, and hand over no cell."""
        diagnosis = self.state.diagnosis.current
        if diagnosis is None or diagnosis.cell != count:
            raise GpumemError(_OUTDATED_DIAGNOSIS)
        result = api.prepare_fix(1, dry_run)
        if not dry_run:
            self.note_action()
        return result

    def note_action(self) -> None:
        """Update the sidebar and the widget after a change that no cell has made."""
        self._session.refresh()
        self.state.publish()
        if self.widget:
            self.widget.after_action()

    def retire_the_widget(self, last_words: Document | None = None) -> None:
        widget = self.widget
        self.widget = None
        if widget:
            widget.retire(last_words)

    def _report(self, result: object) -> dict[str, Any]:
        """Take note of an action, and return its result with the text that a cell would show."""
        self.note_action()
        return {**as_json(result), "text": self._session.frontend.as_text(result)}

    def _search_for_holders(self) -> dict[str, int]:
        """The holders reach the sidebar through the state file, so that every tab gets them."""
        self._session.refresh()
        self.state.note_search(self._session.finder.find(seconds=_SEARCH_SECONDS))
        return {"revision": self.state.revision}

    def _correction(self, count: int, dry_run: bool) -> "Correction":
        with first_use():
            from . import corrections

        correction = corrections.describe(self.fix(count, dry_run), self._session)
        self.state.diagnosis.note_correction(correction.as_one_cell)
        return correction

    def _preview_a_keep(self) -> dict[str, Any]:
        preview = api.release(dry_run=True, keep=True)
        namespace = self._session.frontend.roots.namespace
        # The dialog may show only the first names, so imports come last.
        names = sorted(preview._kept_names, key=lambda name: is_a(namespace.get(name), ModuleType))
        return {**as_json(preview), "kept_names": names}

    def _keep(self) -> "Release":
        """Write the variables to disk. The sidebar asks about any loss, and ends the kernel."""
        self.has_run_since_the_keep = False
        self._unconfirmed_keep = api.prepare_release(dry_run=False, keep=True, force=True)
        return self._unconfirmed_keep

    def _confirm_the_keep(self) -> dict[str, bool]:
        """Say whether the file is still current. This is the last request before a release."""
        if self.has_run_since_the_keep:
            return self._discard_the_keep()
        self.retire_the_widget()
        return {"is_kept": True}

    def _discard_the_keep(self) -> dict[str, bool]:
        """Delete the file, since the kernel goes on and still has the variables."""
        if self._unconfirmed_keep:
            from ...keep import keeping

            keeping.discard(self._unconfirmed_keep)
        self._unconfirmed_keep = None
        return {"is_kept": False}

    def _restore(self, path: str | None, replace: bool) -> dict[str, Any]:
        result = cast("Restored", api.restore(path, replace=replace))
        # If there are no remarks, the sidebar shows a short notification in place of the report.
        has_remarks = any((result.skipped, result._notes, result._not_kept))
        return {**self._report(result), "has_remarks": has_remarks}
