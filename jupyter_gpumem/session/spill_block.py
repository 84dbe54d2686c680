"""Spill during a cell, a `with` block or a script, and show the report."""

import os
import threading
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from ..errors import GpumemError
from ..interpreter import interrupts
from ..interpreter.collector import first_use
from ..results.diagnoses import Notice
from ..results.spills import Spilled
from ..spilling import support
from .session import Session

if TYPE_CHECKING:
    from ..spilling.run import Spill


class SpillBlock:
    """The context manager that `spill()` returns. Inside another spill, it does nothing."""

    _running: ClassVar["SpillBlock | None"] = None

    def __init__(
        self, session: Session, as_json: bool = False, is_the_whole_script: bool = False
    ) -> None:
        self._session = session
        self._as_json = as_json
        self._is_the_whole_script = is_the_whole_script
        self._spill: Spill | None = None
        self._result: Spilled | None = None
        self._owner = (os.getpid(), threading.get_ident())
        self._depth = 0

    @property
    def result(self) -> Spilled:
        if self._result is None:
            raise GpumemError("There is no result until the outermost spill has ended.")
        return self._result

    def __enter__(self) -> "SpillBlock":
        self._owner = (os.getpid(), threading.get_ident())
        if SpillBlock._running is None:
            self._begin()
        elif SpillBlock._running._owner != self._owner:
            raise GpumemError("Cannot spill, because another thread is spilling.")
        self._depth += 1
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._depth -= 1
        # A forked process must not touch its parent's GPU.
        if self._spill is None or self._depth or os.getpid() != self._owner[0]:
            return
        has_finished = error is None or (isinstance(error, SystemExit) and not error.code)
        # An interrupt now is dropped, since the code that it was meant for has ended.
        with interrupts.deferred():
            spill = self._spill
            self._spill = None
            SpillBlock._running = None
            result = spill.end(has_finished)
            self._result = replace(result, _is_the_whole_script=self._is_the_whole_script)
        self._session.frontend.show(self._result, self._as_json)

    def _begin(self) -> None:
        if self._session.is_watching:
            raise GpumemError("Cannot spill while the code is being watched. Do one at a time.")
        support.require()
        with first_use():
            from ..spilling.run import Spill

        spill = Spill(
            self._session.frontend.roots, self._session.origins, self._say_that_it_has_begun
        )
        spill.begin()
        self._spill = spill
        SpillBlock._running = self

    def _say_that_it_has_begun(self) -> None:
        from ..spilling.messages import HAS_BEGUN

        if not self._as_json:
            self._session.frontend.show(Notice(HAS_BEGUN))
