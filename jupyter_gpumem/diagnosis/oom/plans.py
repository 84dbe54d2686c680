"""A remedy as `fix` carries it out, and as the diagnosis words it."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ...holders import targets
from ...interpreter.objects import items_of
from ...interpreter.source import Source, words_in
from ...results.diagnoses import CellToRun, Edit, Remedy
from ...results.fixes import CLEAN, Fix, Wording
from ...units import listed
from ..code import edits
from ..code.edits import Splice
from ..code.liveness import names_assigned
from ..code.reruns import Part
from ..code.resets import logs_of_training
from . import hooks, room
from .findings import NO_STEPS, Batch, Proposal
from .room import Room
from .evidence import Scene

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
    parts: Sequence[Part] = ()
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


def plan(scene: Scene, space: Room, proposal: Proposal) -> Course:
    """A change that cannot be made safely becomes advice."""
    changes = edits.as_edits(proposal.splices)
    rerun = _rerun(scene, space, proposal.splices, proposal.steps)
    if changes is None or rerun is None:
        return plan(scene, space, Proposal(proposal.saves, proposal.text))
    proposal, resized = _with_a_new_size(scene, space, proposal, rerun)
    announced = rerun if proposal.mends else resized
    is_advice = proposal.is_advice or not announced.parts
    code = scene.wording.code(rerun.steps) if proposal.mends and not changes else None
    outcome = _outcome(proposal, announced.steps, changes, is_advice)
    notes = () if proposal.is_advice else announced.notes
    names = _variables_in(room.merged([rerun.steps, resized.steps])) & scene.stack.namespace.keys()
    model = scene.under([scene.step.model_call.owner]) if scene.step.model_call else set()
    return Course(
        Remedy(
            proposal.saves,
            proposal.text,
            code,
            tuple(changes),
            " ".join([outcome, *notes]),
            is_advice,
        ),
        Rerun(rerun.steps) if proposal.is_advice else rerun,
        proposal.splices,
        proposal.batch,
        resized,
        frozenset(name for name in names if model & scene.under_variables([name])),
        {name: mark_of(scene.stack.namespace[name]) for name in names},
    )


def _with_a_new_size(
    scene: Scene, space: Room, proposal: Proposal, rerun: Rerun
) -> tuple[Proposal, Rerun]:
    batch = proposal.batch
    if batch is None or batch.typed is None or batch.obstacle:
        return proposal, rerun
    numbers = batch.typed.numbers
    resizing = [splice for n in numbers for splice in edits.replace(n.source, n.node, "1")]
    resized = _rerun(scene, space, [*proposal.splices, *resizing], proposal.steps)
    if proposal.mends and (resized is None or resized.notes):  # A mere check must cost nothing.
        return replace(proposal, batch=None), rerun
    if resized is None or edits.as_edits(resizing) is None:
        obstacle = f"Make the change in {numbers[0].source.name}, and run your cells from there."
        return replace(proposal, batch=replace(batch, obstacle=obstacle)), rerun
    return proposal, resized


def for_another_try(course: Course, scene: Scene) -> Course:
    """The same cell has run again, and has assigned its variables anew."""
    namespace = scene.stack.namespace
    return replace(course, marks={name: mark_of(namespace.get(name)) for name in course.marks})


def of_commands(saves: int, text: str, steps: Fix, cell: Source, wording: Wording) -> Course:
    return Course(
        Remedy(saves, text, wording.code(steps), (), "runs this."),
        Rerun(steps, [Part(cell, cell.tree.body)]),
    )


def cells_to_run(parts: Sequence[Part], changes: Sequence[Edit]) -> tuple[CellToRun, ...]:
    found = []
    for part in parts:
        own = [edit for edit in changes if edit.file is None and edit.cell == part.cell.count]
        left_out = edits.lines_of(part.left_out) - edits.lines_of(part.statements)
        found.append(CellToRun(part.cell.count, edits.edited(part.cell.typed, own, left_out)))
    return tuple(found)


def _rerun(scene: Scene, space: Room, splices: Sequence[Splice], steps: Fix) -> Rerun | None:
    """A script starts afresh, with no traceback and no earlier variables."""
    if scene.wording.unit != "cell":
        return Rerun(steps, [Part(scene.stack.notebook.running, [])], (*_about_files(splices),))
    parts, unhooking = space.parts_after(splices), hooks.before_an_edit(scene, splices)
    if parts is None or unhooking is None or not all(map(_can_be_cut, parts)):
        return None
    resets, spoiled = space.resets
    if spoiled:
        note = f"The failed run has changed {room.quoted(spoiled)}, so put that back first."
        own = steps if not splices else NO_STEPS
        return Rerun(room.merged([Fix((CLEAN,)), own]), (), (note,))
    undoing = Fix((CLEAN,), (*unhooking, *resets.values(), *_half_made_state(scene)))
    steps = room.merged(
        [undoing, room.without(space.before(parts), resets), room.without(steps, resets)]
    )
    notes = [*_about_files(splices), *_about_parts(scene, parts)]
    if logs := logs_of_training(space.history, scene.stack.namespace, scene.lengths):
        notes.append(f"Training goes on from where it was, and so does {room.quoted(logs)}.")
    return Rerun(steps, parts, tuple(notes))


def _half_made_state(scene: Scene) -> Iterator[str]:
    """An optimizer that fails while it makes one weight's state would raise KeyError next time."""
    for call in (call for call in scene.stack.calls if call.name == "_init_group"):
        if code := scene.code_for(call.owner):
            yield f"{code}.state.popitem();"


def _can_be_cut(part: Part) -> bool:
    return not part.left_out or edits.has_the_same_lines(part.cell)


def _variables_in(steps: Fix) -> set[str]:
    names = {targets.start_of(str(name)) for _, named in steps.commands for name in named}
    return names.union(*(words_in(ast.parse(code)) for code in steps.statements))


def _outcome(proposal: Proposal, steps: Fix, changes: Sequence[Edit], is_advice: bool) -> str:
    """It follows the command's name in a sentence."""
    effects = [_EFFECTS[verb].format(room.quoted(names)) for verb, names in steps.commands if names]
    if proposal.mends and not changes:
        return f"runs this. It {listed(effects, 9)}." if effects else "runs this."
    if steps.statements:
        effects.insert(0, f"runs {room.quoted(steps.statements)}")
    effects = effects or ["frees what the error still holds" if is_advice else "frees the memory"]
    batch = proposal.batch
    if batch:
        effects.append("measures the largest batch that fits")
    is_resized = batch and batch.typed and not batch.obstacle
    if not is_advice and (is_resized or any(edit.file is None for edit in changes)):
        effects.append("gives you the corrected cell")
    return f"{listed(effects, 9)}."


def _about_files(splices: Sequence[Splice]) -> Iterator[str]:
    for name in dict.fromkeys(splice.source.name for splice in splices if splice.source.file):
        yield (
            f"Change {name} yourself. Then reload it, with `importlib.reload`, and repeat any "
            "`from … import` of it."
        )


def _about_parts(scene: Scene, parts: Sequence[Part]) -> Iterator[str]:
    for part in parts[:-1]:
        names = sorted({name for node in part.statements for name in names_assigned(node)})
        if models := [name for name in names if scene.stack.code.has_a_model(name)]:
            yield f"{part.cell.name} must run again, and that makes a new {room.quoted(models)}."
    if parts[-1].left_out:
        last = parts[-1].left_out[-1].end_lineno
        yield f"The rerun leaves out the work that the cell had finished, up to line {last}."
