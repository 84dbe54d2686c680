"""What every move needs from its session, and the checks that every move makes."""

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ..errors import GpumemError
from ..holders.clock import Clock, Progress
from ..holders.roots import RootProvider
from ..pytorch import guards
from ..pytorch.moved import Moved
from ..results.fixes import Wording
from ..tracking.origins import Origins

if TYPE_CHECKING:
    from ..holders.snapshot import HeapSnapshot

_TO_SEE_A_THREAD = 0.2  # In these seconds, a thread allocates or launches what it had begun.

THREAD_AT_WORK = (
    "Another thread is at work on the GPU, and may be using these tensors. Stop it first. "
    "Nothing was changed."
)


class Mover(NamedTuple):
    """The parts of a session that a move uses."""

    roots: RootProvider
    origins: Origins
    wording: Wording
    progress: Progress | None

    @contextlib.contextmanager
    def search(self, parked: dict[int, Moved] | None = None) -> Iterator["HeapSnapshot"]:
        from ..holders import snapshot as snapshots

        with snapshots.take(self.roots, Clock(progress=self.progress), parked=parked) as snapshot:
            if not snapshot.complete:
                raise GpumemError("Another thread is in a long backward pass. Try again after it.")
            yield snapshot

    @property
    def guard_message(self) -> str:
        resume = self.wording.mention("resume")
        return f"{guards.PARKED}: its data is off the GPU until {resume} brings it back."


def give_threads_time() -> None:
    time.sleep(_TO_SEE_A_THREAD)
