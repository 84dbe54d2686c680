"""The parts of a session that a move needs. This module is imported when the extension loads."""

from typing import NamedTuple

from ..holders.clock import Progress
from ..holders.roots import RootProvider
from ..results.fixes import Wording
from ..tracking.origins import Origins


class Mover(NamedTuple):
    """Where to search for tensors, and how to speak to the user."""

    roots: RootProvider
    origins: Origins
    wording: Wording
    progress: Progress | None
