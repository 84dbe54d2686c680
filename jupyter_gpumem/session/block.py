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

_started_for_blocks: set[Session] = set()  # outside IPython, one tracks only while it watches


class Block:
    """One run of it, from when this is made until `end`."""

    def __init__(self, session: Session, subject: Subject, as_json: bool = False) -> None:
        self._session, self._pid = session, os.getpid()
        if not session.is_tracking:
            session.start()
            _started_for_blocks.add(session)
        outer = session.span_here()
        self._span = session.begin("", outer.count if outer else None)
        self._span.subject, self._span.prints_json = subject, as_json

    def watch(self, detail: Detail, frame: FrameType | None = None) -> None:
        """`frame` is that of a `with` statement."""
        span = self._span
        if frame:
            span.home = frame.f_code.co_filename, frame.f_code.co_name
        with logging_our_faults():
            watch = self._session.watch(span, detail, frame.f_globals if frame else None)
            if frame and watch and watch.lines:
                watch.lines.follow(frame)

    def end(self, error: BaseException | None) -> Watched | None:
        """None if it has ended already, or this process is a fork."""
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
    """A search then finds the failed frames at once, and knows them as the traceback's."""
    earlier = {name: each for name, each in vars(sys).items() if name == "last_value"}
    if error is not None:
        sys.last_value = error
    try:
        yield
    finally:
        vars(sys).pop("last_value", None)
        vars(sys).update(earlier)


class Watcher:
    """What `watch()` returns."""

    def __init__(self, session: Session, detail: Detail) -> None:
        self._session, self._detail = session, detail
        self._blocks: list[Block] = []
        self._result: Watched | None = None

    @property
    def result(self) -> Watched:
        if self._result is None:
            raise GpumemError("There is no result until the `with` block has ended.")
        return self._result

    def __enter__(self) -> "Watcher":
        self._blocks.append(Block(self._session, "block"))
        callers = frames.outwards(sys._getframe(1))  # the first may be an ExitStack's
        self._blocks[-1].watch(self._detail, next(filter(frames.is_users, callers), None))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._result = self._blocks.pop().end(error)
