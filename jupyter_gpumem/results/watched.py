"""The report of a watched cell, block or script."""

from dataclasses import dataclass, field
from typing import Literal

from .cells import CellWarning
from .holders import GRADIENTS, OPTIMIZER_STATE, PARAMETERS, Holder

Subject = Literal["cell", "block", "script"]

ACTIVATIONS, BACKWARD, OPTIMIZER_STEP = "activations", "backward", "optimizer_step"
WORKSPACES, EARLIER, OTHER, UNKNOWN = "workspaces", "earlier", "other", "unknown"
ROLES = (
    *(PARAMETERS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, BACKWARD, OPTIMIZER_STEP),
    *(WORKSPACES, EARLIER, OTHER, UNKNOWN),
)


@dataclass(frozen=True)
class Place:
    """A line of the user's, in a cell or in a file."""

    cell: int | None = None
    file: str | None = None
    line: int | None = None
    function: str | None = None
    source: str = ""


@dataclass(frozen=True, kw_only=True)
class PeakLine(Place):
    """What one line had allocated that was still alive. Without a line, `cell` may be known."""

    called_from: Place | None
    bytes: int
    role: str  # that of most of it
    _is_earlier: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class PeakLayer:
    """One module's own memory, without its children's; or that of all its repeats."""

    name: str
    bytes: int
    model: str
    kind: str
    count: int
    weights: int  # the part of `bytes` that is parameters, gradients and optimizer state
    output: tuple[int, ...] | None
    _gives_logits: bool = field(default=False, repr=False)
    _like_its_output: int = field(default=0, repr=False)  # bytes that only their size ties to it


@dataclass(frozen=True, kw_only=True)
class AtPeak(Place):
    """One card at its highest. The place is that of the allocation which got it there."""

    called_from: Place | None
    seconds: float
    lines: tuple[PeakLine, ...]
    roles: dict[str, int]
    layers: tuple[PeakLayer, ...] | None
    _in_backward: bool = field(default=False, repr=False)
    _cudnn_search: int = field(default=0, repr=False)  # These bytes are among the workspaces.
    _is_the_start: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Line:
    """What one source line allocated, over all its hits."""

    line: int
    function: str | None
    source: str
    hits: int
    allocated: int  # all that it asked for, freed since or not
    net: int
    peak: int  # the most that one hit rose above the level at its start
    cell: int | None
    file: str | None


@dataclass(frozen=True)
class WatchedDevice:
    """One card."""

    index: int
    before: int
    after: int
    peak: int | None
    timeline: tuple[tuple[float, int], ...]  # seconds, and the most allocated until the next
    reserved_timeline: tuple[tuple[float, int], ...]
    limit: int | None  # all that PyTorch could have, at the end
    at_peak: AtPeak | None


@dataclass(frozen=True)
class EmptyCacheCalls:
    """The calls to `empty_cache()`."""

    calls: int
    freed: int
    by_libraries: int


@dataclass(frozen=True)
class Watched:
    """The whole report."""

    count: int | None
    ok: bool
    seconds: float
    host_delta: int | None
    devices: tuple[WatchedDevice, ...]
    empty_cache: EmptyCacheCalls
    left_behind: tuple[Holder, ...]
    lines: tuple[Line, ...] | None
    warnings: tuple[CellWarning, ...]
    notes: tuple[str, ...]
    _subject: Subject = field(default="cell", repr=False)
