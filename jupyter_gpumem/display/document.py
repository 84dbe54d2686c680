"""The blocks that reports are made of. `text.py` and `html.py` render them.

Every string in a document is plain text, and the renderers escape it.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

# An excerpt is code that may be cut off where the page is narrow.
Style = Literal["text", "number", "code", "excerpt"]

_MOST_SIZE_STEPS = 4


class Text(NamedTuple):
    """A paragraph. Text between backticks is shown as code."""

    text: str
    tone: Literal["plain", "strong", "muted"] = "plain"
    indented: bool = False
    spaced: bool = False  # A gap comes before the paragraph.


class Code(NamedTuple):
    """Lines of code that the user can copy and run, or a diff."""

    text: str
    is_a_diff: bool = False


class Entry(NamedTuple):
    """The first line about something that takes memory. Indented blocks may follow it."""

    size: str
    name: str  # This is code, and is empty for memory that has no name.
    description: str
    origin: str = ""


class Table(NamedTuple):
    """Rows of cells, with a style for each column."""

    styles: Sequence[Style]
    rows: Sequence[Sequence[str]]
    titles: Sequence[str] = ()


class Part(NamedTuple):
    """One section of a bar. The key chooses its colour."""

    key: str
    label: str
    bytes: int | None
    note: str = ""


class Bar(NamedTuple):
    """A stacked bar with a legend."""

    parts: Sequence[Part]

    def total(self) -> int:
        return sum(part.bytes for part in self.parts if part.bytes)


class Series(NamedTuple):
    """One value for each column of a chart."""

    label: str
    values: Sequence[int]


class Chart(NamedTuple):
    """A chart of memory over time or over cells. Positions on its x axis go from 0 to 1."""

    title: str
    back: Series
    front: Series
    ticks: Sequence[tuple[float, str]]  # Each has a position and a label.
    mark: tuple[float, str]  # This is the position and the label of the peak.
    limit: int | None = None  # A horizontal line is drawn at this size.
    has_gaps: bool = False  # The columns are drawn apart.

    def size_ticks(self) -> list[int]:
        """Return round sizes for the y axis, from 0 to the first that covers the whole chart."""
        highest = max(1, self.limit or 0, *self.back.values, *self.front.values)
        unit = 1024 ** int(math.log(highest, 1024))
        step = max(1, round(round_step(highest / unit, _MOST_SIZE_STEPS) * unit))
        return list(range(0, highest + step, step))


Block = Text | Code | Entry | Table | Bar | Chart


class Document(NamedTuple):
    """One output of a cell or a command."""

    blocks: Sequence[Block]
    is_warning: bool = False


def round_step(length: float, most: int) -> float:
    """Return 1, 2 or 5 times a power of ten, such that `most` steps cover the length."""
    power: float = 10 ** math.floor(math.log10(length / most))
    for factor in (1, 2, 5):
        if power * factor * most >= length:
            return power * factor
    return power * 10


def thinned(values: Sequence[int], most: int) -> list[int]:
    """Reduce the values to at most `most`. Each group keeps its highest, so no spike is lost."""
    if len(values) <= most:
        return list(values)
    highest = []
    for group in range(most):
        start = group * len(values) // most
        end = (group + 1) * len(values) // most
        highest.append(max(values[start:end]))
    return highest


def cell_name(count: int | None, before_tracking: bool = False) -> str:
    if before_tracking:
        return "before tracking began"
    if count is None:
        return ""
    return f"In[{count}]"
