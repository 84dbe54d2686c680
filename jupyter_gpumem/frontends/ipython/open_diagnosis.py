"""Decide for how long the panels show a diagnosis: until the cell that failed has run."""

from ...results.cells import Cell
from ...results.diagnoses import Explanation
from ...session.session import Session


class OpenDiagnosis:
    """It is told of every cell that ends, and of every corrected cell that is offered."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._closed: Explanation | None = None
        self._failed_cell: Cell | None = None
        self._corrected_source: str | None = None

    @property
    def current(self) -> Explanation | None:
        diagnosis = self._session.last_diagnosis
        if diagnosis is self._closed:
            return None
        return diagnosis

    @property
    def cell_id(self) -> str | None:
        if self._failed_cell is None:
            return None
        return self._failed_cell.cell_id

    def note_correction(self, source: str) -> None:
        self._corrected_source = source.strip()

    def note_cell(self, cell: Cell, source: str) -> None:
        diagnosis = self.current
        if diagnosis is None:
            return
        if diagnosis.cell == cell.count:
            self._failed_cell = cell
        elif source.strip() == self._corrected_source or self._is_a_rerun(cell, diagnosis):
            self._closed = diagnosis

    def _is_a_rerun(self, cell: Cell, diagnosis: Explanation) -> bool:
        failed = self._failed_cell
        if failed is None or failed.count != diagnosis.cell:
            # The error is older than the session, so any work on the GPU may be its rerun.
            return bool(cell.devices)
        if failed.cell_id:
            return cell.cell_id == failed.cell_id
        return cell.title == failed.title  # Some front ends give their cells no ids.
