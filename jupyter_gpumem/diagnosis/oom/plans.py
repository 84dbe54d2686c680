"""Turn a proposal into a plan: the remedy that the user reads, and what `fix` does for it."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...holders import targets
from ...interpreter.objects import items_of
from ...interpreter.source import Source, words_in
from ...results.diagnoses import CellToRun, Edit, Remedy
from ...results.fixes import CLEAN, Fix, Wording
from ...units import listed
from ..code import edits
from ..code.edits import Splice
from ..code.liveness import names_assigned
from ..code.reruns import CellRerun
from . import growth_remedies, messages, room, training
from .evidence import Evidence
from .findings import NO_STEPS, Batch, Proposal
from .room import Room

_SPILL_LINE = "%%gpuspill\n"


class Fingerprint(NamedTuple):
    """This changes when a variable is assigned or added to."""

    identity: int
    length: int


@dataclass(frozen=True)
class Rerun:
    """Cells to run, in order, and the steps that make room for them."""

    steps: Fix = NO_STEPS
    cells: Sequence[CellRerun] = ()
    costs: tuple[str, ...] = ()  # These sentences say what this rerun asks of the user.
    on_training: tuple[str, ...] = ()  # These say what stays of a failed training loop.
    spills: bool = False  # The last cell gets `%%gpuspill` as its first line.

    @property
    def notes(self) -> tuple[str, ...]:
        return (*self.costs, *self.on_training)

    @property
    def new_first_line(self) -> list[Edit]:
        if not self.spills or not self.cells:
            return []
        cell = self.cells[-1].cell
        first_line = cell.typed.partition("\n")[0]
        return [Edit(cell.count, None, 1, first_line, _SPILL_LINE + first_line)]

    def cells_to_run(self, changes: Sequence[Edit]) -> tuple[CellToRun, ...]:
        results = []
        for rerun in self.cells:
            count = rerun.cell.count
            own = []
            for edit in changes:
                if edit.file is None and edit.cell == count and edit not in self.new_first_line:
                    own.append(edit)
            left_out = edits.lines_of(rerun.left_out) - edits.lines_of(rerun.statements)
            # The cell's own first line may be left out, so the magic is not added as an edit.
            header = ""
            if self.spills and rerun is self.cells[-1]:
                header = _SPILL_LINE
            typed = rerun.cell.typed
            source = header + edits.edited(typed, own, left_out)
            whole = header + edits.edited(typed, own, ())
            results.append(CellToRun(count, source, typed, whole))
        return tuple(results)


@dataclass(frozen=True)
class Plan:
    """How `fix` carries out one remedy. It outlives the error, so it has no user's object."""

    remedy: Remedy
    rerun: Rerun
    splices: Sequence[Splice] = ()
    batch: Batch | None = None
    if_resized: Rerun = Rerun()  # A new batch size may need earlier cells to run too.
    model_variables: frozenset[str] = frozenset()  # These must stay until the batch is measured.
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)

    @property
    def can_be_carried_out(self) -> bool:
        return not self.remedy._is_advice


def fingerprint(value: object) -> Fingerprint:
    return Fingerprint(id(value), len(items_of(value)))


def fingerprints(names: Iterable[str], namespace: dict[str, Any]) -> dict[str, Fingerprint]:
    return {name: fingerprint(namespace.get(name)) for name in names}


def of_commands(saves: int, text: str, steps: Fix, cell: Source, wording: Wording) -> Plan:
    """Make a plan that runs some of our commands, and then the whole cell as it is."""
    remedy = Remedy(saves, text, wording.code(steps), _outcome=messages.RUNS_THIS)
    return Plan(remedy, Rerun(steps, [CellRerun(cell, cell.tree.body)]))


def of_proposal(evidence: Evidence, space: Room, proposal: Proposal) -> Plan:
    """A change that cannot be made safely becomes advice."""
    changes = edits.as_edits(proposal.splices)
    rerun = _rerun(evidence, space, proposal.splices, proposal.steps)
    if changes is None or rerun is None:
        return of_proposal(evidence, space, Proposal(proposal.saves, proposal.text))
    rerun = replace(rerun, spills=proposal.spills)
    changes += rerun.new_first_line
    proposal, if_resized = _with_a_new_size(evidence, space, proposal, rerun)
    expected = rerun if proposal.steps_suffice else if_resized
    remedy = _remedy(proposal, expected, changes, evidence.wording)
    namespace = evidence.stack.namespace
    names = _variables_in(room.merged([rerun.steps, if_resized.steps])) & namespace.keys()
    if proposal.is_advice:
        rerun = Rerun(rerun.steps)
    return Plan(
        remedy,
        rerun,
        proposal.splices,
        proposal.batch,
        if_resized,
        _sharing_the_model(evidence, names),
        fingerprints(names, namespace),
    )


def _with_a_new_size(
    evidence: Evidence, space: Room, proposal: Proposal, rerun: Rerun
) -> tuple[Proposal, Rerun]:
    """Plan the rerun for a changed batch size. If there is none, the proposal is told why."""
    batch = proposal.batch
    if batch is None or batch.typed is None or batch.obstacle:
        return proposal, rerun
    resizing = batch.typed.changed_to(1)
    resized = _rerun(evidence, space, [*proposal.splices, *resizing], proposal.steps)
    # Where the steps should suffice, the batch is only checked, and that must cost nothing.
    if proposal.steps_suffice and (resized is None or resized.costs):
        return replace(proposal, batch=None), rerun
    if resized is None or edits.as_edits(resizing) is None:
        obstacle = messages.change_it_yourself(batch.typed.numbers[0].source.name)
        return replace(proposal, batch=replace(batch, obstacle=obstacle)), rerun
    return proposal, resized


def _rerun(evidence: Evidence, space: Room, splices: Sequence[Splice], steps: Fix) -> Rerun | None:
    """Return None if the cells cannot safely run again with these edits."""
    if evidence.wording.unit != "cell":
        # A script starts afresh, with no traceback and no earlier variables.
        script = CellRerun(evidence.stack.notebook.running, [])
        return Rerun(steps, [script], tuple(_notes_on_files(splices)))
    cells = space.cells_after(splices)
    unhooking = growth_remedies.removal_of_edited_hooks(evidence, splices)
    if cells is None or unhooking is None or not all(map(_can_be_cut, cells)):
        return None

    resets, impossible = space.resets
    if impossible:
        if splices:
            steps = NO_STEPS
        return Rerun(room.merged([Fix((CLEAN,)), steps]), (), (messages.restore_first(impossible),))
    mending = list(training.half_made_state(evidence))
    zeroing = training.stale_gradients(evidence, cells[-1])
    undoing = Fix((CLEAN,), (*unhooking, *resets.values(), *zeroing, *mending))
    making_room = room.without(space.steps_before(cells), resets)
    steps = room.merged([undoing, making_room, room.without(steps, resets)])

    costs = [*_notes_on_files(splices), *_notes_on_cells(evidence, cells)]
    if mending:
        costs.append(messages.HALF_MADE_STATE)
    on_training = training.notes(evidence, space.history, cells)
    return Rerun(steps, cells, tuple(costs), tuple(on_training))


def _can_be_cut(rerun: CellRerun) -> bool:
    return not rerun.left_out or edits.has_the_same_lines(rerun.cell)


def _variables_in(steps: Fix) -> set[str]:
    names: set[str] = set()
    for _, arguments in steps.commands:
        names.update(map(targets.start_of, map(str, arguments)))
    for code in steps.statements:
        names |= words_in(ast.parse(code))
    return names


def _sharing_the_model(evidence: Evidence, names: set[str]) -> frozenset[str]:
    if evidence.step.model_call is None:
        return frozenset()
    model = evidence.blocks_under([evidence.step.model_call.owner])
    return frozenset(name for name in names if model & evidence.blocks_under_variables([name]))


def _remedy(proposal: Proposal, rerun: Rerun, changes: list[Edit], wording: Wording) -> Remedy:
    is_advice = proposal.is_advice or not rerun.cells
    effects = []
    for verb, names in rerun.steps.commands:
        if names:
            effects.append(messages.EFFECTS[verb].format(messages.quoted(names)))
    code = None
    if proposal.steps_suffice and not changes:
        code = wording.code(rerun.steps)
        outcome = messages.runs_this(effects)
    else:
        if rerun.steps.statements:
            effects.insert(0, messages.runs(rerun.steps.statements))
        outcome = _outcome(effects, proposal.batch, changes, is_advice)
    if not proposal.is_advice:
        outcome = " ".join([outcome, *rerun.notes])
    return Remedy(
        proposal.saves, proposal.text, code, tuple(changes), outcome, is_advice, rerun.spills
    )


def _outcome(effects: list[str], batch: Batch | None, changes: list[Edit], is_advice: bool) -> str:
    if effects:
        phrases = list(effects)
    elif is_advice:
        phrases = [messages.FREES_THE_ERROR]
    else:
        phrases = [messages.FREES_THE_MEMORY]
    if batch:
        phrases.append(messages.MEASURES_THE_BATCH)
    is_resized = batch and batch.typed and not batch.obstacle
    if not is_advice and (is_resized or edits.change_a_cell(changes)):
        phrases.append(messages.GIVES_THE_CELL)
    return f"{listed(phrases, 9)}."


def _notes_on_files(splices: Sequence[Splice]) -> Iterator[str]:
    files = dict.fromkeys(splice.source.name for splice in splices if splice.source.file)
    return map(messages.change_the_file, files)


def _notes_on_cells(evidence: Evidence, cells: Sequence[CellRerun]) -> Iterator[str]:
    for cell, statements in cells[:-1]:
        models = sorted(filter(evidence.stack.user_code.has_a_model, names_assigned(*statements)))
        if models:
            yield messages.makes_new_models(cell.name, models)
    if cells[-1].left_out:
        yield messages.leaves_out(cells[-1].left_out[-1].end_lineno)
