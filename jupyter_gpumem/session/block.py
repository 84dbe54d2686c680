"""Watch a stretch of code that is no cell: a `with` block, or a whole script."""

import contextlib
import os
import sys
from collections.abc import Iterator
from types import FrameType

from ..errors import GpumemError, logging_our_faults
from ..interpreter import frames
from ..results.watched import Subject, Watched
from .frontend import Detail
from .session import Session

# Outside IPython, a session tracks only for as long as it watches a block.
_started_for_blocks: set[Session] = set()


class Block:
    """One run of a block. It is tracked from when this is made until `end` is called."""

    def __init__(self, session: Session, subject: Subject, as_json: bool = False) -> None:
        self._session = session
        self._pid = os.getpid()
        if not session.is_tracking:
            session.start()
            _started_for_blocks.add(session)
        outer = session.span_here()
        self._span = session.begin("", outer.count if outer else None)
        self._span.subject = subject
        self._span.prints_json = as_json

    def watch(self, detail: Detail, frame: FrameType | None = None) -> None:
        """Record the block in detail. `frame` is the one that runs its `with` statement."""
        namespace = None
        if frame:
            self._span.home = frame.f_code.co_filename, frame.f_code.co_name
            namespace = frame.f_globals
        with logging_our_faults():
            watch = self._session.watch(self._span, detail, namespace)
            if frame and watch and watch.lines:
                watch.lines.follow(frame)

    def end(self, error: BaseException | None) -> Watched | None:
        """Show the report and return it. A fork has none, nor has a block that already ended."""
        session = self._session
        if self._span not in session.spans or os.getpid() != self._pid:
            return None
        is_ok = error is None or (isinstance(error, SystemExit) and not error.code)
        try:
            with logging_our_faults(), _as_the_last_error(error):
                session.end(self._span, is_ok, error)
        finally:
            if session in _started_for_blocks and not session.spans:
                _started_for_blocks.remove(session)
                session.stop()
        return self._span.report


@contextlib.contextmanager
def _as_the_last_error(error: BaseException | None) -> Iterator[None]:
    """Put the error where a search looks for the last traceback, so that it finds its frames."""
    earlier = {}
    if "last_value" in vars(sys):
        earlier["last_value"] = sys.last_value
    if error is not None:
        sys.last_value = error
    try:
        yield
    finally:
        vars(sys).pop("last_value", None)
        vars(sys).update(earlier)


class Watcher:
    """The context manager that `watch()` returns."""

    def __init__(self, session: Session, detail: Detail) -> None:
        self._session = session
        self._detail = detail
        self._blocks: list[Block] = []
        self._result: Watched | None = None

    @property
    def result(self) -> Watched:
        if self._result is None:
            raise GpumemError("There is no result until the `with` block has ended.")
        return self._result

    def __enter__(self) -> "Watcher":
        self._blocks.append(Block(self._session, "block"))
        self._blocks[-1].watch(self._detail, _nearest_frame_of_the_users())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._result = self._blocks.pop().end(error)


def _nearest_frame_of_the_users() -> FrameType | None:
    """The direct caller of `__enter__` may be a library's, such as an ExitStack."""
    for frame in frames.outwards(sys._getframe(1)):
        if frames.is_users(frame):
            return frame
    return None
