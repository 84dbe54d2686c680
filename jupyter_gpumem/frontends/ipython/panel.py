"""A kernel's answers to the sidebar's requests. Sidebars of other versions ask too."""

from collections.abc import Callable
from typing import Any

from ... import api
from ...actions.resume import Resumer
from ...errors import GpumemError
from ...pytorch import moved
from ...results import as_json
from ...session import Session
from .panel_state import PanelState

_MOST_HOLDERS = 30
_SEARCH_SECONDS = 3.0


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
        self._cells_at_the_keep: int | None = None
        self._requests: dict[str, Callable[..., object]] = {
            "holders": self._refresh_holders,
            "preview": lambda: api.clean(dry_run=True),
            "clean": self._acting(api.clean),
            "variables": lambda: api.release(dry_run=True),
            "park": self._acting(api.park),
            "resume": self._acting(self.resume),
            "keep_preview": lambda: api.release(dry_run=True, keep=True),
            "keep": self._keep,
            "is_kept": lambda: {"is_kept": self._cells_at_the_keep == self._session.begun},
            "restore": self._acting(api.restore),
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
        frontend = self._frontend
        resumer = Resumer(frontend.roots, self._session.origins, frontend.wording, None)
        return resumer.resume_among(moved.parked())

    def _acting(self, action: Callable[..., object]) -> Callable[..., object]:
        """The reply has the report's words too."""

        def act(*arguments: str) -> object:
            result = action(*arguments)
            self.state.note_action()
            return {**as_json(result), "text": self._frontend.as_text(result)}

        return act

    def _keep(self) -> object:
        """The sidebar ends the kernel, once it has seen that no cell has run since."""
        result = api.prepare_release(dry_run=False, keep=True)
        self._cells_at_the_keep = self._session.begun
        return result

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
