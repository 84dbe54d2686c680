"""What there is to show, apart from how. Every string in a document is plain text."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Style = Literal["text", "number", "code"]


class Text(NamedTuple):
    """One paragraph. What stands between backticks is code."""

    text: str
    tone: Literal["plain", "strong", "muted"] = "plain"
    indented: bool = False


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


class Plot(NamedTuple):
    """Columns: a level for each, and a peak behind it."""

    levels: Sequence[int]
    peaks: Sequence[int]
    caption: str


Block = Text | Code | Table | Bar | Plot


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
