"""What each cell did to memory."""

from dataclasses import dataclass
from typing import Literal

WarningKind = Literal["empty_cache", "growth", "imbalance"]

_LEAST_FOR_A_FOOTER = 2**20


@dataclass(frozen=True, slots=True)
class CellWarning:
    """A warning as the history records it."""

    kind: WarningKind
    message: str
    shown: bool


@dataclass(frozen=True, slots=True)
class CellDevice:
    """What one cell did to one GPU."""

    index: int
    allocated_delta: int
    reserved_delta: int
    peak: int | None
    allocated: int
    reserved: int

    @property
    def before(self) -> int:
        return self.allocated - self.allocated_delta

    @property
    def rise(self) -> int:
        """How far the peak was above the level at the start."""
        return (self.peak or self.allocated) - self.before

    @property
    def is_worth_a_footer(self) -> bool:
        """A rise of the cache does not count, since the tiniest tensor takes a whole segment."""
        given_back = -self.reserved_delta
        return max(abs(self.allocated_delta), self.rise, given_back) >= _LEAST_FOR_A_FOOTER


@dataclass(frozen=True, slots=True)
class Cell:
    """The record of one cell."""

    count: int | None
    ok: bool
    host_delta: int | None
    devices: tuple[CellDevice, ...]
    warnings: tuple[CellWarning, ...]
    seconds: float
    cell_id: str | None
    title: str  # This is the start of the cell's first line.


@dataclass(frozen=True)
class History:
    """The answer to `cells`."""

    cells: tuple[Cell, ...]


@dataclass(frozen=True)
class Footer:
    """The GPUs that a cell changed, with what is free on each and what has left each."""

    devices: tuple[CellDevice, ...]
    free: dict[int, int | None]
    parked: dict[int, int]
    spilled: dict[int, int]
    caught_errors: int
