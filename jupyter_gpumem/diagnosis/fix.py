"""`fix`: make room, measure the batch if that is the trouble, and hand over the corrected cells."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..errors import GpumemError
from ..holders import targets
from ..results.diagnoses import CellToRun, Fixed
from ..results.fixes import Command, Fix, Wording
from . import messages
from .code import edits
from .code.notebook import split_header
from .diagnoser import Diagnoser
from .oom import plans, room
from .oom.plans import Plan
from .resize import Resizing


class Mender:
    """Carries out one remedy of the last diagnosis. `run` runs one of our commands."""

    def __init__(
        self,
        diagnoser: Diagnoser,
        namespace: dict[str, Any],
        run: Callable[[Command], object],
        wording: Wording,
    ) -> None:
        self._diagnoser = diagnoser
        self._namespace = namespace
        self._run_command = run
        self._wording = wording
        self._done: list[Fix] = []

    def preview(self, number: int) -> Fixed:
        plan = self._plan(number)
        rerun = plan.rerun
        if plan.batch and not plan.remedy.code:
            rerun = plan.if_resized
        notes = []
        if any(rerun.steps):
            notes.append(messages.would_run(rerun.steps, self._wording))
        if plan.batch:
            notes.append(messages.WOULD_MEASURE)
        changes = plan.remedy.edits
        cells = rerun.cells_to_run(changes)
        return Fixed(
            plan.remedy,
            None,
            changes,
            cells,
            dry_run=True,
            _notes=(*notes, *rerun.notes),
            _is_new=edits.change_a_cell(changes),
        )

    def carry_out(self, number: int) -> Fixed:
        return self._carry_out(self._plan(number), [])

    def _carry_out(self, plan: Plan, notes: list[str]) -> Fixed:
        rerun = plan.rerun
        splices = list(plan.splices)
        if plan.batch:
            resizing = Resizing(plan.batch, self._diagnoser, is_only_a_check=bool(plan.remedy.code))
            self._run(rerun.steps, sparing=plan.model_variables)
            new_size, notes = resizing.measure(self._namespace)
            splices += new_size
            if new_size:
                rerun = plan.if_resized
            elif not plan.remedy.code:  # The cell would only fail again.
                spill = self._plan_to_spill()
                if spill:
                    return self._carry_out(spill, notes)
                rerun = replace(rerun, cells=())
        self._run(rerun.steps)

        done = room.merged(self._done)
        notes += rerun.notes
        if plan.remedy.code and "offload" in dict(done.commands):
            notes.append(messages.way_back(self._wording))
        changes = (*(edits.as_edits(splices) or ()), *rerun.new_first_line)
        is_cut_short = any(cell.left_out for cell in rerun.cells)
        return Fixed(
            replace(plan.remedy, edits=changes),
            self._wording.code(done) if any(done) else None,
            changes,
            rerun.cells_to_run(changes),
            _notes=tuple(notes),
            _is_new=edits.change_a_cell(changes) or is_cut_short,
        )

    def _plan_to_spill(self) -> Plan | None:
        return next((plan for plan in self._diagnoser.plans if plan.rerun.spills), None)

    def _plan(self, number: int) -> Plan:
        count = len(self._diagnoser.plans)
        if self._diagnoser.last is None:
            raise GpumemError(messages.NOTHING_HAS_FAILED)
        if count == 0:
            raise GpumemError(messages.no_remedy(self._wording))
        if type(number) is not int or not 1 <= number <= count:
            raise GpumemError(messages.no_such_remedy(number, count))
        plan = self._diagnoser.plans[number - 1]
        self._refuse_if_outdated(plan)
        return plan

    def _refuse_if_outdated(self, plan: Plan) -> None:
        """A variable that has changed since the diagnosis may have work that must not be lost."""
        if self._diagnoser.has_run_since:
            raise GpumemError(messages.HAS_RUN_SINCE)
        assigned = self._diagnoser.assigned_since()
        for name, before in plan.fingerprints.items():
            if name not in self._namespace:
                continue
            emptied = before._replace(length=0)
            now = plans.fingerprint(self._namespace[name])
            if name in assigned or now not in (before, emptied):
                raise GpumemError(messages.has_changed(name))

    def _run(self, steps: Fix, sparing: frozenset[str] = frozenset()) -> None:
        """Run the steps, except for what is done already and variables that have been deleted."""
        done = room.merged(self._done)
        for statement in steps.statements:
            if statement not in done.statements:
                self._execute(statement)
                self._done.append(Fix((), (statement,)))
        done_by_verb = dict(done.commands)
        for verb, wanted in steps.commands:
            names = []
            for name in wanted:
                if name not in done_by_verb.get(verb, ()) and self._may_touch(name, sparing):
                    names.append(name)
            takes_no_names = not wanted
            if names or (takes_no_names and verb not in done_by_verb):
                command = Command(verb, tuple(names))
                self._run_command(command)
                self._done.append(Fix((command,)))

    def _execute(self, statement: str) -> None:
        if statement.startswith("for "):  # A loop's variable must not replace one of the user's.
            exec(statement, self._namespace, {})
        else:
            exec(statement, self._namespace)

    def _may_touch(self, target: object, sparing: frozenset[str]) -> bool:
        if not isinstance(target, str):  # This is a process's id.
            return True
        variable = targets.start_of(target)
        return variable in self._namespace and variable not in sparing


def as_one_cell(cells: tuple[CellToRun, ...]) -> str:
    """Join the cells, since a front end takes only one new cell.

    A cell magic can stand only at the top, so only those of the last cell are kept.
    """
    if len(cells) == 1:
        return cells[0].source
    parts = []
    for cell in cells:
        _, body = split_header(cell.source)
        parts.append(f"# In[{cell.count}]\n{body}")
    header, _ = split_header(cells[-1].source)
    return header.lstrip("\n") + "\n\n".join(parts)
