"""A remedy as `fix` carries it out, and as the diagnosis words it."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ...heap import targets
from ...interpreter.objects import items_of
from ...results.diagnoses import CellToRun, Edit, Remedy
from ...results.fixes import CLEAN, Fix, Wording
from ...units import listed
from ..code import edits
from ..code.edits import Splice
from ..code.reruns import assigned_by
from ..code.source import Source, words_in
from . import hooks, room
from .findings import NO_STEPS, Batch, Proposal
from .room import Room
from .scene import Scene

_EFFECTS = {
    "free": "deletes {} (which the rerun makes again)",
    "offload": "moves {} to CPU RAM",
    "detach": "drops the graphs of {}",
    "compact": "copies {} to new blocks",
    "kill": "ends process {}",
}


@dataclass(frozen=True)
class Rerun:
    """Cells to run, in order, and the steps that make room for them."""

    steps: Fix = NO_STEPS
    cells: Sequence[Source] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Course:
    """It has no object of the user's."""

    remedy: Remedy
    rerun: Rerun
    splices: Sequence[Splice] = ()
    batch: Batch | None = None
    if_resized: Rerun = Rerun()  # A new batch size may need earlier cells to run too.
    after_trials: frozenset[str] = frozenset()  # These variables have the model that is tried.
    marks: dict[str, tuple[int, int]] = field(default_factory=dict)


def mark_of(value: object) -> tuple[int, int]:
    """It shows whether a variable has been assigned or added to since the diagnosis."""
    return id(value), len(items_of(value))


def plan(scene: Scene, space: Room, proposal: Proposal) -> Course | None:
    """None if its edit cannot be made."""
    changes, unhooking = (
        edits.as_edits(proposal.splices),
        hooks.before_an_edit(scene, proposal.splices),
    )
    if changes is None or unhooking is None:
        return None
    own_steps = room.merged([Fix((), unhooking), proposal.steps])
    rerun = resized = _rerun(scene, space, proposal.splices, own_steps)
    if proposal.batch and proposal.batch.typed:
        numbers = proposal.batch.typed.numbers
        resizing = [splice for n in numbers for splice in edits.replace(n.source, n.node, "1")]
        resized = _rerun(scene, space, [*proposal.splices, *resizing], own_steps)
    if proposal.mends and resized.notes:  # A mere check of the batch must not cost a model.
        proposal, resized = replace(proposal, batch=None), rerun
    announced = rerun if proposal.mends else resized
    code = scene.wording.code(rerun.steps) if proposal.mends and not changes else None
    outcome = " ".join([_outcome(proposal, announced.steps, changes), *announced.notes])
    names = _variables_in(room.merged([rerun.steps, resized.steps])) & scene.stack.namespace.keys()
    model = scene.under([scene.step.model_call.owner]) if scene.step.model_call else set()
    return Course(
        Remedy(proposal.saves, proposal.text, code, tuple(changes), outcome, proposal.is_advice),
        replace(rerun, cells=()) if proposal.is_advice else rerun,
        proposal.splices,
        proposal.batch,
        resized,
        frozenset(name for name in names if model & scene.under_variables([name])),
        {name: mark_of(scene.stack.namespace[name]) for name in names},
    )


def for_another_try(course: Course, scene: Scene) -> Course:
    """The same cell has run again, and has assigned its variables anew."""
    namespace = scene.stack.namespace
    return replace(course, marks={name: mark_of(namespace.get(name)) for name in course.marks})


def of_commands(saves: int, text: str, steps: Fix, cell: Source, wording: Wording) -> Course:
    return Course(Remedy(saves, text, wording.code(steps), (), "runs this."), Rerun(steps, [cell]))


def cells_to_run(cells: Sequence[Source], changes: Sequence[Edit]) -> tuple[CellToRun, ...]:
    found = []
    for cell in cells:
        own = [edit for edit in changes if edit.file is None and edit.cell == cell.count]
        found.append(CellToRun(cell.count, edits.edited(cell.typed, own)))
    return tuple(found)


def _rerun(scene: Scene, space: Room, splices: Sequence[Splice], steps: Fix) -> Rerun:
    """A script starts afresh, with no traceback and no earlier variables."""
    cells = space.reruns.after(splices)
    if scene.wording.unit == "cell":
        steps = room.merged([Fix((CLEAN,)), space.before(cells), steps])
    return Rerun(steps, cells, (*_about_files(splices), *_about_models(scene, cells)))


def _variables_in(steps: Fix) -> set[str]:
    names = {targets.start_of(str(name)) for _, named in steps.commands for name in named}
    return names.union(*(words_in(ast.parse(code)) for code in steps.statements))


def _outcome(proposal: Proposal, steps: Fix, changes: Sequence[Edit]) -> str:
    """It follows the command's name in a sentence."""
    effects = [_EFFECTS[verb].format(room.quoted(names)) for verb, names in steps.commands if names]
    if proposal.mends and not changes:
        return " ".join(["runs this.", *([f"It {listed(effects, 9)}."] if effects else [])])
    if proposal.is_advice:
        return f"{listed(effects or ['frees what the error still holds'], 9)}."
    if steps.statements:
        effects.insert(0, f"runs {room.quoted(steps.statements)}")
    effects = effects or ["frees the memory"]
    if proposal.batch:
        effects.append("measures the largest batch that fits")
    if (proposal.batch and proposal.batch.typed) or any(edit.file is None for edit in changes):
        effects.append("gives you the corrected cell")
    return f"{listed(effects, 9)}."


def _about_files(splices: Sequence[Splice]) -> Iterator[str]:
    for name in dict.fromkeys(splice.source.name for splice in splices if splice.source.file):
        yield (
            f"Change {name} yourself. Then reload it, with `importlib.reload`, and repeat any "
            "`from … import` of it."
        )


def _about_models(scene: Scene, cells: Sequence[Source]) -> Iterator[str]:
    for cell in cells[:-1]:
        names = sorted(set().union(*map(assigned_by, cell.tree.body)))
        if models := [name for name in names if scene.has_a_model(name)]:
            yield f"{cell.name} must run again, and that makes a new {room.quoted(models)}."
