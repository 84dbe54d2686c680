"""The errors in a saved notebook. Its code and prose may speak of errors that never happened."""

import re
from typing import NamedTuple

import msgspec

from ..errors import GpumemError

_STARTS_LIKE_JSON = re.compile(r"[\s\ufeff]*(?=\{)")
_STARTS_LIKE_A_NOTEBOOK = re.compile(r'\{\s*"cells"\s*:')
_REPORTS_AN_ERROR = re.compile(r"error|exception|traceback", re.IGNORECASE)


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
    """A cell, with the text of its errors."""

    position: int  # The first cell has 1.
    execution_count: int | None
    text: str


def failed_cells(text: str) -> list[FailedCell] | None:
    """In the order in which they ran. None if the text is no notebook."""
    start = _STARTS_LIKE_JSON.match(text)
    if start is None:
        return None
    try:
        notebook = msgspec.json.decode(text[start.end() :], type=_Notebook)
    except (ValueError, RecursionError) as error:
        if _STARTS_LIKE_A_NOTEBOOK.match(text, start.end()):
            raise GpumemError(
                f"That notebook is damaged or cut short ({error}). Paste the error itself."
            ) from None
        return None
    found = []
    for position, cell in enumerate(notebook.cells, start=1):
        if errors := _errors_of(cell):
            found.append(FailedCell(position, cell.execution_count, errors))
    return sorted(found, key=lambda cell: cell.execution_count or 0)


def _errors_of(cell: _Cell) -> str:
    """A script that the cell ran has printed its error, and a stream may be stored in pieces."""
    printed = "".join("".join(output.text) for output in cell.outputs)
    lines = [printed] if _REPORTS_AN_ERROR.search(printed) else []
    for output in cell.outputs:
        if output.output_type == "error":
            lines += output.traceback
            if output.evalue not in "".join(output.traceback[-1:]) or not output.traceback:
                lines.append(f"{output.ename}: {output.evalue}")
    return "\n".join(lines)
