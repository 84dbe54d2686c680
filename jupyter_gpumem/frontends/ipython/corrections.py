"""Describe a fix to the sidebar, which changes the notebook's cells in place."""

from dataclasses import dataclass

from ...diagnosis import fix, messages
from ...diagnosis.code.notebook import split_header
from ...display.document import cell_name
from ...results.diagnoses import Fixed
from ...session.session import Session


@dataclass(frozen=True)
class Diff:
    place: str
    lines: list[str]  # Each starts with a minus, a plus or a space.


@dataclass(frozen=True)
class CellChange:
    """A cell that must run again. Its two texts are equal if it needs no edit."""

    count: int | None
    cell_id: str | None
    as_it_ran: str
    corrected: str


@dataclass(frozen=True)
class Correction:
    """What a fix would do, or has done and leaves to the sidebar."""

    remedy: str
    code: str | None
    outcome: str
    notes: tuple[str, ...]
    diffs: list[Diff]
    edits_a_file: bool
    cells: list[CellChange]
    # This has all that must run again. It is for when the user's own cells cannot simply be run.
    as_one_cell: str
    is_partial: bool  # Running the whole cells would repeat work that must not be repeated.


def _as_one_cell(result: Fixed) -> str:
    """A comment says what the cell is for, since it outlasts every message about it."""
    if not result.cells:
        return ""
    header, body = split_header(fix.as_one_cell(result.cells))
    names = " and ".join(cell_name(cell.count) for cell in result.cells)
    return f"{header}# Run this once in place of {names}, and then delete it.\n{body}"


def describe(result: Fixed, session: Session) -> Correction:
    cell_ids = {cell.count: cell.cell_id for cell in session.cells}
    changes = []
    for cell in result.cells:
        changes.append(CellChange(cell.count, cell_ids.get(cell.count), cell._typed, cell._whole))
    return Correction(
        remedy=result.remedy.text,
        code=result.remedy.code,
        outcome=f"Fix {result.remedy._outcome}",
        notes=result._notes,
        diffs=[Diff(messages.place_of(edit), messages.diff(edit)) for edit in result.edits],
        edits_a_file=any(edit.file for edit in result.edits),
        cells=changes,
        as_one_cell=_as_one_cell(result),
        is_partial=any(cell.source != cell._whole for cell in result.cells),
    )
