"""The report of a watched cell, block or script."""

from dataclasses import dataclass, field
from typing import Literal

from .cells import CellWarning
from .holders import GRADIENTS, OPTIMIZER_STATE, PARAMETERS, Holder

Subject = Literal["cell", "block", "script"]

ACTIVATIONS = "activations"
BACKWARD = "backward"
OPTIMIZER_STEP = "optimizer_step"
WORKSPACES = "workspaces"
EARLIER = "earlier"
OTHER = "other"
UNKNOWN = "unknown"
ROLES = (
    PARAMETERS,
    GRADIENTS,
    OPTIMIZER_STATE,
    ACTIVATIONS,
    BACKWARD,
    OPTIMIZER_STEP,
    WORKSPACES,
    EARLIER,
    OTHER,
    UNKNOWN,
)


@dataclass(frozen=True)
class Place:
    """A line of the user's code, in a cell or in a file."""

    cell: int | None = None
    file: str | None = None
    line: int | None = None
    function: str | None = None
    source: str = ""


@dataclass(frozen=True, kw_only=True)
class PeakLine(Place):
    """The memory at the peak that one line had allocated.

    For memory from before the watched code, `line` is None and `cell` is the cell that made it.
    """

    called_from: Place | None
    bytes: int
    role: str  # This is the role of most of those bytes.
    _is_earlier: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class PeakLayer:
    """The memory of one module, without its children's. Like modules share one entry."""

    name: str
    bytes: int
    model: str
    kind: str
    count: int
    weights: int  # This part of `bytes` is parameters, gradients and optimizer state.
    output: tuple[int, ...] | None
    _has_children: bool = field(default=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class AtPeak(Place):
    """One GPU at its peak. The place is the line of the allocation that reached the peak."""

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
    """The memory that one source line allocated, over all its runs."""

    line: int
    function: str | None
    source: str
    hits: int
    allocated: int  # This includes the memory that has been freed since.
    net: int
    peak: int  # This is the most that one run rose above the level at its start.
    cell: int | None
    file: str | None


@dataclass(frozen=True)
class WatchedDevice:
    """One GPU. A timeline pairs each time with the highest level until the next time."""

    index: int
    before: int
    after: int
    peak: int | None
    timeline: tuple[tuple[float, int], ...]
    reserved_timeline: tuple[tuple[float, int], ...]
    limit: int | None  # This is the most that PyTorch could have reserved at the end.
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
