"""What there is to show, apart from how. Every string in a document is plain text."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

Style = Literal["text", "number", "code"]


class Text(NamedTuple):
    """One paragraph. What stands between backticks is code."""

    text: str
    tone: Literal["plain", "strong", "muted"] = "plain"
    indented: bool = False
    spaced: bool = False  # It starts a new part, after a gap.


class Code(NamedTuple):
    """Lines to copy and run as they stand."""

    text: str


class Table(NamedTuple):
    """Rows, with a style for each column."""

    styles: Sequence[Style]
    rows: Sequence[Sequence[str]]
    titles: Sequence[str] = ()


class Part(NamedTuple):
    """One stretch of a bar. Its key chooses its colour."""

    key: str
    label: str
    bytes: int | None
    note: str = ""


class Bar(NamedTuple):
    """Parts of a whole, with their legend."""

    parts: Sequence[Part]


class Series(NamedTuple):
    """A height for each column."""

    label: str
    values: Sequence[int]


class Chart(NamedTuple):
    """Sizes over time or over cells. Positions along it go from 0 to 1."""

    title: str
    back: Series
    front: Series
    ticks: Sequence[tuple[float, str]]
    mark: tuple[float, str]  # of the peak
    limit: int | None = None  # drawn as a line
    has_gaps: bool = False  # between its columns

    def size_ticks(self) -> list[int]:
        """Round sizes, from 0 to the first that is above all that is drawn."""
        highest = max(1, self.limit or 0, *self.back.values, *self.front.values)
        unit = 1024 ** int(math.log(highest, 1024))
        step = max(1, round(round_step(highest / unit, 4) * unit))
        return [step * n for n in range(math.ceil(highest / step) + 1)]


Block = Text | Code | Table | Bar | Chart


def round_step(length: float, most: int) -> float:
    """1, 2 or 5 times a power of ten, so that `most` steps cover the length."""
    power: float = 10 ** math.floor(math.log10(length / most))
    return next(power * n for n in (1, 2, 5, 10) if power * n * most >= length)


class Document(NamedTuple):
    """One output."""

    blocks: Sequence[Block]
    is_warning: bool = False


def thinned(values: Sequence[int], most: int) -> list[int]:
    """At most `most` values, each the highest of its stretch, so that no spike is lost."""
    n = len(values)
    if n <= most:
        return list(values)
    return [max(values[i * n // most : (i + 1) * n // most]) for i in range(most)]


def cell_name(count: int | None, before_tracking: bool = False) -> str:
    if before_tracking:
        return "before tracking began"
    return "" if count is None else f"In[{count}]"
