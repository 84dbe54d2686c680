"""What each cell did to memory."""

from dataclasses import dataclass
from typing import Literal

from ..units import MIB


@dataclass(frozen=True, slots=True)
class CellWarning:
    kind: Literal["empty_cache", "growth", "imbalance"]
    message: str
    shown: bool


@dataclass(frozen=True, slots=True)
class CellDevice:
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
    def changed(self) -> bool:
        """False for passing scraps, such as printing a tensor makes."""
        return bool(self.allocated_delta or self.reserved_delta or self.rise >= MIB)


@dataclass(frozen=True, slots=True)
class Cell:
    count: int | None
    ok: bool
    host_delta: int | None
    devices: tuple[CellDevice, ...]
    warnings: tuple[CellWarning, ...]
    seconds: float
    cell_id: str | None
    title: str  # the start of its first line


@dataclass(frozen=True)
class History:
    cells: tuple[Cell, ...]
