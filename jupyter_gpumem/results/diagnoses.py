"""Explanations of errors, warnings, and findings about the set-up."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from .cells import WarningKind
from .holders import Holder, Unexplained

if TYPE_CHECKING:
    from .watched import AtPeak


@dataclass(frozen=True)
class Edit:
    """Whole lines of a cell or a file, and those that take their place."""

    cell: int | None
    file: str | None
    line: int  # The editor gives the first line this number.
    old: str
    new: str


@dataclass(frozen=True)
class Remedy:
    """One way to make room, and about how much it makes."""

    saves: int
    text: str
    code: str | None = None  # This runs as it stands. It is None if the user's code must change.
    edits: tuple[Edit, ...] = ()
    _outcome: str = field(default="", repr=False)  # This says what `fix` would do.
    _is_advice: bool = field(default=False, repr=False)  # Only the user can make the change.
    _spills: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class CellToRun:
    """A cell, with a remedy's edits made."""

    count: int | None
    source: str  # This lacks any statement that must not run again.
    _typed: str = field(default="", repr=False)  # This is the cell as it ran.
    _whole: str = field(default="", repr=False)  # This has the edits, and every statement.


@dataclass(frozen=True)
class Fixed:
    """The answer to `fix`."""

    remedy: Remedy
    ran: str | None
    edits: tuple[Edit, ...]
    cells: tuple[CellToRun, ...]
    dry_run: bool = False
    _notes: tuple[str, ...] = field(default=(), repr=False)
    _is_new: bool = field(default=False, repr=False)  # The cells differ from the user's own.


@dataclass(frozen=True)
class Explanation:
    """The diagnosis of an error."""

    family: str | None
    facts: dict[str, int] = field(default_factory=dict)
    cause: str | None = None
    advice: tuple[str, ...] = ()
    summary: str = "jupyter-gpumem does not recognise this as a GPU or memory error."
    missing: tuple[str, ...] = ()
    while_loading: bool = False
    other_families: tuple[str, ...] = ()
    also: tuple[str, ...] = ()  # These other causes contributed.
    # The fields from here on are known only in the process where the error happened.
    split: dict[str, int] | None = None
    remedies: tuple[Remedy, ...] = ()
    traceback_holds: int | None = None
    holders: tuple[Holder, ...] = ()
    cell: int | None = None
    at_failure: "AtPeak | None" = None  # Only code that was watched has this.
    _position: int | None = field(default=None, repr=False)  # This counts a saved notebook's cells.
    _findings: tuple[str, ...] = field(default=(), repr=False)  # These precede the remedies.
    # Each row has the bytes and the label of something that was on the GPU.
    _account: tuple[tuple[int, str], ...] = field(default=(), repr=False)

    @property
    def _can_be_fixed(self) -> bool:
        return bool(self.remedies) and not self.remedies[0]._is_advice


@dataclass(frozen=True)
class Brief:
    """An explanation as it is shown unasked, under a traceback."""

    explanation: Explanation


@dataclass(frozen=True)
class Alert:
    """A warning, before it is rendered."""

    kind: WarningKind
    headline: str
    cause: tuple[object, ...] = ()  # The warning is not shown again while this stays the same.
    holders: tuple[Holder | Unexplained, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Notice:
    """A remark about the extension itself, such as what it cannot see on this machine."""

    text: str


@dataclass(frozen=True)
class Finding:
    """The outcome of one check of the set-up."""

    level: Literal["ok", "warning", "error"]
    message: str


@dataclass(frozen=True)
class Checkup:
    """The answer to `doctor`."""

    findings: tuple[Finding, ...]
