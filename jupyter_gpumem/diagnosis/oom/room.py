"""Plan what must be freed before the cells run again, and how to do that with the least loss."""

import ast
import sys
from collections.abc import Container, Iterable, Sequence
from functools import cached_property

from ...holders import targets
from ...holders.plans import Planner
from ...holders.roots import Source as RootSource
from ...holders.targets import Target
from ...interpreter.objects import is_a
from ...machine import host_memory
from ...pytorch import tensors
from ...results.fixes import Argument, Command, Fix
from ...results.holders import GRADIENTS, OPTIMIZER_STATE
from ..code import reruns
from ..code.edits import Splice
from ..code.history import History
from ..code.reruns import CellRerun, Resets
from .evidence import Evidence


class Room:
    """A rerun would make its variables' new values beside the old ones, so those must go first."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._planner = Planner(evidence.snapshot)
        stack = evidence.stack
        self.history = History(stack.notebook, stack.user_code, stack.cell, _stateful(evidence))
        self._steps: dict[tuple[ast.stmt, ...], Fix] = {}

    @cached_property
    def resets(self) -> Resets:
        evidence = self._evidence
        if not evidence.step.outer_loops:  # The failed statement has had no time to add anything.
            return Resets({}, [])
        return reruns.resets(self.history, evidence.stack.namespace, evidence.start_lengths)

    def cells_after(self, splices: Sequence[Splice]) -> list[CellRerun] | None:
        needed = self._evidence.needed
        has_trained = bool(needed[GRADIENTS] or needed[OPTIMIZER_STATE])
        return reruns.after_edits(self.history, splices, has_trained)

    def steps_before(self, cells: Sequence[CellRerun]) -> Fix:
        statements = tuple(statements_of(cells))
        if statements not in self._steps:
            self._steps[statements] = self._plan(cells)
        return self._steps[statements]

    def _plan(self, cells: Sequence[CellRerun]) -> Fix:
        """The old values go to CPU RAM if they can, so that nothing is lost until the rerun."""
        evidence = self._evidence
        replaced, read = self._variables_of(cells)
        protected = evidence.blocks_under_variables(read - replaced)
        large = []
        for root in evidence.graph.variables_named(replaced):
            if self._is_large(evidence.graph.blocks_under([id(root)]) - protected):
                large.append(targets.of_variable(evidence.snapshot, root))
        large.sort(key=lambda target: target.label)
        movable = []
        for target in large:
            if not self._leads_to(target, protected):
                movable.append(target)
        if not self._moving_suffices(movable, protected):
            movable = []
        labels: dict[str, list[str]] = {"free": [], "offload": []}
        for target in large:
            verb = "offload" if target in movable else "free"
            labels[verb].append(target.label)
        return Fix(tuple(Command(verb, tuple(names)) for verb, names in labels.items() if names))

    def _variables_of(self, cells: Sequence[CellRerun]) -> tuple[set[str], set[str]]:
        """Return the variables that the cells replace, and those that they read."""
        stack = self._evidence.stack
        earlier = stack.liveness(statements_of(cells[:-1]), failed_line=sys.maxsize)
        failed = stack.on_a_rerun
        if cells[-1].left_out and stack.cell:
            failed = stack.liveness(cells[-1].statements, stack.cell.line)
        replaced = earlier.replaced.keys() | (failed.replaced.keys() - earlier.mentioned)
        return replaced, earlier.read | failed.read

    def _moving_suffices(self, movable: list[Target], protected: set[int]) -> bool:
        """Whether a move to CPU RAM is possible, and frees about as much as deleting would."""
        evidence = self._evidence
        bytes_of = evidence.snapshot.blocks.bytes_of
        freeing = self._planner.plan("free", movable)
        moving = self._planner.plan("offload", movable)
        moved = evidence.graph.blocks_of(moving.moved)
        if bytes_of(moved) >= host_memory.available().bytes / 2 or not moved.isdisjoint(protected):
            return False
        staying = freeing.freed - moving.freed - self._planner.plan("clean", []).freed
        return bytes_of(staying) < evidence.least_to_report

    def _is_large(self, blocks: set[int]) -> bool:
        """A small tensor counts too if it keeps a large segment from being given back."""
        memory = self._evidence.snapshot.blocks
        unreleasable = sum(memory.stragglers.get(address, 0) for address in blocks)
        return memory.bytes_of(blocks) + unreleasable >= self._evidence.capacity / 30

    def _leads_to(self, target: Target, blocks: set[int]) -> bool:
        snapshot = self._evidence.snapshot
        return not blocks.isdisjoint(snapshot.graph.blocks_of(snapshot.tensors_under(target.nodes)))


def _stateful(evidence: Evidence) -> set[str]:
    """Name the variables that have GPU memory, a model or an optimizer."""
    reader = tensors.reader()
    names = {root.label for root in evidence.graph.roots_from(RootSource.VARIABLE)}
    for name, value in list(evidence.stack.namespace.items()):
        if is_a(value, reader.module_type, reader.optimizer_type):
            names.add(name)
    return names


def statements_of(cells: Sequence[CellRerun]) -> list[ast.stmt]:
    statements = []
    for cell in cells:
        statements += cell.statements
    return statements


def merged(fixes: Iterable[Fix]) -> Fix:
    """Join fixes into one, which has one command for each verb, with `clean` and `free` first."""
    statements: list[str] = []
    by_verb: dict[str, list[Argument]] = {}
    for fix in fixes:
        statements += fix.statements
        for verb, names in fix.commands:
            by_verb.setdefault(verb, []).extend(names)
    commands = []
    for verb in dict.fromkeys(["clean", "free", *by_verb]):
        if verb not in by_verb:
            continue
        command = Command(verb, tuple(dict.fromkeys(by_verb[verb])))
        if verb == "free":
            commands.append(command)
        else:  # A variable that has been deleted cannot be named again.
            commands += _command_without(command, by_verb.get("free", ()))
    return Fix(tuple(commands), tuple(dict.fromkeys(statements)))


def without(steps: Fix, variables: Container[str]) -> Fix:
    """Leave out what the steps do to these variables."""
    commands = []
    for command in steps.commands:
        commands += _command_without(command, variables)
    statements = []
    for code in steps.statements:
        if targets.start_of(code) not in variables:
            statements.append(code)
    return Fix(tuple(commands), tuple(statements))


def _command_without(command: Command, variables: Container[Argument]) -> list[Command]:
    """A command that loses all its names is dropped, since without names it applies to all."""
    verb, names = command
    left = tuple(name for name in names if targets.start_of(str(name)) not in variables)
    if names and not left:
        return []
    return [Command(verb, left)]
