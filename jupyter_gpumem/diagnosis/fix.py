"""`fix`: make room, measure the batch if that is the trouble, and hand over the corrected cells."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..errors import GpumemError
from ..holders import targets
from ..results.diagnoses import CellToRun, Fixed
from ..results.fixes import Command, Fix, Wording
from ..units import counted
from .code import edits
from .code.notebook import HEADER
from .diagnoser import Diagnoser
from .oom import plans as courses
from .oom import room
from .oom.plans import Course
from .resize import Resizing


class Mender:
    """`run` carries out one of our commands."""

    def __init__(
        self,
        diagnoser: Diagnoser,
        namespace: dict[str, Any],
        run: Callable[[Command], object],
        wording: Wording,
    ) -> None:
        self._diagnoser, self._namespace = diagnoser, namespace
        self._run_command, self._wording = run, wording
        self._done: list[Fix] = []

    def preview(self, number: int) -> Fixed:
        course = self._course(number)
        rerun = course.if_resized if course.batch and not course.remedy.code else course.rerun
        notes = [f"It would run {self._wording.in_a_sentence(rerun.steps)}."] * any(rerun.steps)
        if course.batch:
            notes.append("It would measure the largest batch that fits.")
        changes = course.remedy.edits
        cells = courses.cells_to_run(rerun.parts, changes)
        return Fixed(course.remedy, None, changes, cells, True, (*notes, *rerun.notes))

    def carry_out(self, number: int) -> Fixed:
        course = self._course(number)
        rerun, splices = course.rerun, list(course.splices)
        notes: list[str] = []
        if course.batch:
            resizing = Resizing(course.batch, self._diagnoser, bool(course.remedy.code))
            self._run(rerun.steps, but_not=course.after_trials)
            resized, notes = resizing.measure(self._namespace)
            splices += resized
            if resized:
                rerun = course.if_resized
            elif not course.remedy.code:
                rerun = replace(rerun, parts=())
        self._run(rerun.steps)
        changes, done = tuple(edits.as_edits(splices) or ()), room.merged(self._done)
        return Fixed(
            replace(course.remedy, edits=changes),
            self._wording.code(done) if any(done) else None,
            changes,
            courses.cells_to_run(rerun.parts, changes),
            _notes=(*notes, *rerun.notes, *self._ways_back(course, done)),
            _is_new=any(e.file is None for e in changes) or any(p.left_out for p in rerun.parts),
        )

    def _course(self, number: int) -> Course:
        found = self._diagnoser.courses
        if self._diagnoser.last is None:
            raise GpumemError("Nothing has failed with a GPU error, so there is nothing to fix.")
        if not found:
            explain = self._wording.mention("explain")
            raise GpumemError(f"The last error has no remedy that can be run. See {explain}.")
        if type(number) is not int or not 1 <= number <= len(found):
            remedies = counted(len(found), "remedy", "remedies")
            raise GpumemError(f"There is no remedy {number!r}. The diagnosis has {remedies}.")
        self._refuse_if_outdated(found[number - 1])
        return found[number - 1]

    def _refuse_if_outdated(self, course: Course) -> None:
        """A variable that has changed since the diagnosis may have work that must not be lost."""
        if self._diagnoser.has_run_since:
            raise GpumemError("The cell has run since the error, so there is nothing to fix.")
        assigned = self._diagnoser.assigned_since()
        for name, (identity, length) in course.marks.items():
            now = courses.mark_of(self._namespace.get(name))
            has_changed = name in assigned or now not in ((identity, length), (identity, 0))
            if has_changed and name in self._namespace:
                raise GpumemError(
                    f"Nothing was done, because `{name}` has changed since the error. Run the "
                    "cell again for a new diagnosis."
                )

    def _run(self, steps: Fix, but_not: frozenset[str] = frozenset()) -> None:
        """It leaves out what has been done already, and variables that have been deleted."""
        done = room.merged(self._done)
        for statement in steps.statements:
            if statement not in done.statements:
                exec(statement, self._namespace, self._scope_for(statement))
                self._done.append(Fix((), (statement,)))
        for verb, wanted in steps.commands:
            earlier = dict(done.commands).get(verb)
            names = [name for name in wanted if name not in (earlier or ())]
            names = [name for name in names if self._is_there(name, but_not)]
            if names or (not wanted and earlier is None):
                self._run_command(Command(verb, tuple(names)))
                self._done.append(Fix((Command(verb, tuple(names)),)))

    def _scope_for(self, statement: str) -> dict[str, Any]:
        """A loop's variable must not replace one of the user's."""
        return {} if statement.startswith("for ") else self._namespace

    def _is_there(self, target: object, but_not: frozenset[str]) -> bool:
        if not isinstance(target, str):
            return True
        variable = targets.start_of(target)
        return variable in self._namespace and variable not in but_not

    def _ways_back(self, course: Course, done: Fix) -> list[str]:
        if course.remedy.code and "offload" in dict(done.commands):
            return [f"{self._wording.mention('resume')} brings back what has moved to CPU RAM."]
        return []


def as_one_cell(cells: tuple[CellToRun, ...]) -> str:
    """A front end takes only one new cell. A cell magic can stand only on its first line."""
    if len(cells) == 1:
        return cells[0].source
    parts = [f"# In[{cell.count}]\n{HEADER.sub('', cell.source, count=1)}" for cell in cells]
    header: str = HEADER.findall(cells[-1].source)[0].lstrip("\n")
    return header + "\n\n".join(parts)
