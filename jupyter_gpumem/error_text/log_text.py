"""Turn a paste, a log file or a saved notebook into text that patterns can search.

That text is "squeezed": it is in lower case and has no white space at all, because a terminal wraps
lines in the middle of words and numbers. Colour codes and the prefixes of loggers are removed too.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import msgspec

from ..errors import GpumemError
from ..units import KIB, MIB, size

_LARGEST = 512 * MIB
_TOO_LARGE = (
    f"That text is over {size(_LARGEST)}, which is too long to explain. "
    "Pass only its end: `tail -c 100M FILE | gpumem explain`."
)
_PIECE_LENGTH = 256 * KIB
_OVERLAP = 16 * KIB  # This is longer than any message with the end of its traceback.

_COLOUR_CODE = re.compile(rb"\x1b\[[0-9;]*m")
_NOISE = re.compile(
    r"""
      # A terminal's control sequence, however its escape character was saved.
      (?:\x1b|\\x1b|\\u001b|\\033|\^\[|[\u241b\ufffd]) \[ [0-9;?]{0,30} [A-Za-z]
      # A colour code that has lost its escape character, such as [31m.
    | \[ [0-9;]{1,12} m
      # An invisible character, a part of a box, or Markdown's emphasis.
    | [\u200b-\u200f\u00ad\u2060\ufeff\x00\u2500-\u257f`*]
    """,
    re.VERBOSE,
)
_LINE_PREFIX = re.compile(
    r"""(?:[ \t]*(?:
        [#>|]+                                                  # a comment or a quotation
      | \[[^\[\]]{1,40}\]:?                                     # [rank0]: [Error] [core.py:330]
      | \([^()]{0,60}pid=\d+[^()]{0,40}\)                       # (Worker pid=12)
      | \d{1,6}:(?!\d\d)                                        # 12: from srun or grep -n
      | (?:\d{4}[-/])?\d\d[-/]\d\d[ T]\d\d:\d\d:\d\d[.,\d]{0,10}Z?:?  # 2031-04-05 06:07:08,910
      | \d\d:\d\d:\d\d[.,\d]{0,10}                              # 06:07:08.910
      | (?:ERROR|WARNING|INFO|CRITICAL|DEBUG|E)(?=[ \t]|:[ \t]):?  # a log level, or pytest's E
      | [\w.-]{1,40}[ \t]+\|(?=[ \t])                           # web-1 | from docker compose
      | -(?=[ \t])                                              # a dash between other prefixes
    )){1,8}""",
    re.VERBOSE,
)
_RANK = re.compile(r"rank ?\d+|pid=\d+|default\d+", re.IGNORECASE)
_SPACE_BETWEEN_DIGITS = re.compile(r"(?<=\d)[ \t]+(?=\d)")
_LOOKALIKES = str.maketrans("‘’“”。", "''\"\".")

_START_OF_JSON = re.compile(r"[\s\ufeff]*(?=\{)")
_START_OF_A_NOTEBOOK = re.compile(r'\{\s*"cells"\s*:')
_MENTIONS_AN_ERROR = re.compile(r"error|exception|traceback", re.IGNORECASE)


def read(stream: BinaryIO) -> str:
    """Read a file in any common encoding."""
    import charset_normalizer  # Most kernels never need this import.

    if stream.seekable():
        _check_length(stream.seek(0, os.SEEK_END))
        stream.seek(0)
    data = stream.read(_LARGEST + 1)
    _check_length(len(data))
    # A log with many colour codes would be taken for binary data.
    decoded = charset_normalizer.from_bytes(_COLOUR_CODE.sub(b"", data)).best()
    if decoded is None:
        raise GpumemError("That is not text in any known encoding. Is it compressed, or a picture?")
    return str(decoded)


def check_size(log: str) -> None:
    _check_length(len(log))


def _check_length(length: int) -> None:
    if length > _LARGEST:
        raise GpumemError(_TOO_LARGE)


def any_of(*wordings: str) -> re.Pattern[str]:
    """Compile a pattern that finds any of these in squeezed text. Their spaces are ignored."""
    return re.compile("|".join(wordings).replace(" ", ""))


def squeezed(log: str) -> Iterator[str]:
    """Squeeze a log in overlapping pieces, so that a long one is never copied whole."""
    piece = ""
    start = 0
    while start < len(log):
        end = _end_of_piece(log, start)
        piece = piece[-_OVERLAP:] + _squeeze(log[start:end])
        yield piece
        start = end


def _end_of_piece(log: str, start: int) -> int:
    """A piece ends at the end of a line, unless one line fills all of it."""
    limit = start + _PIECE_LENGTH
    if limit >= len(log):
        return limit
    last_break = max(log.rfind("\n", start, limit), log.rfind("\r", start, limit))
    if last_break == -1:
        return limit
    return last_break + 1


def _squeeze(text: str) -> str:
    if not text.isascii():
        # Normalising a run of combining marks takes quadratic time, so each character goes alone.
        plain_forms = {ord(char): unicodedata.normalize("NFKC", char) for char in set(text)}
        text = text.translate(plain_forms | _LOOKALIKES)
    text = _NOISE.sub("", text)
    text = text.replace("\\n", "\n").replace("&gt;", ">").replace("&nbsp;", " ")
    text = _without_prefixes(text)
    # Two numbers in neighbouring columns of a table must not run together.
    text = _SPACE_BETWEEN_DIGITS.sub("|", text)
    return "".join(text.lower().split())


def _without_prefixes(text: str) -> str:
    """Remove each line's prefix, and group the lines by rank, since a job's ranks interleave."""
    lines_by_rank: defaultdict[str, list[str]] = defaultdict(list)
    rank = ""
    for line in text.splitlines():
        prefix = _LINE_PREFIX.match(line)
        if prefix:
            line = line[prefix.end() :]
            named_rank = _RANK.search(prefix[0])
            if named_rank:
                rank = named_rank[0]
        lines_by_rank[rank].append(line)
    return "\n".join("\n".join(lines) for lines in lines_by_rank.values())


class _Output(msgspec.Struct):
    output_type: str
    ename: str = ""
    evalue: str = ""
    traceback: list[str] = []
    text: str | list[str] = ""


class _Cell(msgspec.Struct):
    cell_type: str
    execution_count: int | None = None
    outputs: list[_Output] = []


class _Notebook(msgspec.Struct):
    cells: list[_Cell]


class FailedCell(NamedTuple):
    """A cell of a saved notebook, with the text of its errors."""

    position: int  # The first cell is at position 1.
    execution_count: int | None
    text: str


def failed_cells(text: str) -> list[FailedCell] | None:
    """List a saved notebook's failed cells in the order that they ran, or None for other text.

    Only outputs are read, because code and prose may mention errors that never happened.
    """
    notebook = _parse_notebook(text)
    if notebook is None:
        return None
    failed = []
    for position, cell in enumerate(notebook.cells, start=1):
        errors = _errors_of(cell)
        if errors.strip():
            failed.append(FailedCell(position, cell.execution_count, errors))
    return sorted(failed, key=lambda cell: cell.execution_count or 0)


def _parse_notebook(text: str) -> _Notebook | None:
    start = _START_OF_JSON.match(text)
    if start is None:
        return None
    try:
        return msgspec.json.decode(text[start.end() :], type=_Notebook)
    except (ValueError, RecursionError) as error:
        if _START_OF_A_NOTEBOOK.match(text, start.end()):
            raise GpumemError(
                f"That notebook is damaged or cut short ({error}). Paste the error itself instead."
            ) from None
        return None


def _errors_of(cell: _Cell) -> str:
    lines = []
    # A script that the cell ran prints its error. A stream may be saved in several pieces.
    printed = "".join("".join(output.text) for output in cell.outputs)
    if _MENTIONS_AN_ERROR.search(printed):
        lines.append(printed)
    for output in cell.outputs:
        if output.output_type != "error":
            continue
        lines += output.traceback
        if not output.traceback or output.evalue not in output.traceback[-1]:
            lines.append(f"{output.ename}: {output.evalue}")
    return "\n".join(lines)
