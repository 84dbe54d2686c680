"""What must be freed before the cells run again, and how to do that with the least loss."""

import ast
from collections.abc import Container, Iterable, Sequence
from functools import cached_property

from ...holders import targets
from ...holders.plans import Planner
from ...holders.roots import Source as RootSource
from ...interpreter.objects import is_a
from ...machine import host_memory
from ...pytorch import tensors
from ...results.fixes import Argument, Command, Fix
from ...results.holders import GRADIENTS, OPTIMIZER_STATE
from ...units import listed
from ..code import reruns, resets
from ..code.edits import Splice
from ..code.history import History
from ..code.reruns import Part
from ..code.resets import Resets
from .evidence import Scene


class Room:
    """A rerun would make its variables' new values beside the old ones."""

    def __init__(self, scene: Scene) -> None:
        self._scene, self._planner = scene, Planner(scene.snapshot)
        reader, stack = tensors.reader(), scene.stack
        stateful = {root.label for root in scene.graph.roots_from(RootSource.VARIABLE)}
        for name, value in list(stack.namespace.items()):
            if is_a(value, reader.module_type, reader.optimizer_type):
                stateful.add(name)
        self.history = History(stack.notebook, stack.code, stack.cell, stateful)
        self._known: dict[tuple[ast.stmt, ...], Fix] = {}

    @cached_property
    def resets(self) -> Resets:
        """Outside a loop, the failed statement has had no time to add anything."""
        stack = self._scene.stack
        if not any(place.loops for place in self._scene.step.outer_places):
            return Resets({}, [])
        return resets.find(self.history, stack.namespace, self._scene.lengths)

    def parts_after(self, splices: Iterable[Splice]) -> list[Part] | None:
        needed = self._scene.needed
        return reruns.after(
            self.history, splices, bool(needed[GRADIENTS] or needed[OPTIMIZER_STATE])
        )

    def before(self, parts: Sequence[Part]) -> Fix:
        statements = tuple(statement for part in parts for statement in part.statements)
        if statements not in self._known:
            self._known[statements] = self._plan(parts)
        return self._known[statements]

    def _plan(self, parts: Sequence[Part]) -> Fix:
        """The old values go to CPU RAM if they can, so that nothing is lost until the rerun."""
        scene, stack = self._scene, self._scene.stack
        statements = [statement for part in parts[:-1] for statement in part.statements]
        earlier, failed = stack.liveness(statements, 10**9), stack.on_a_rerun
        if parts[-1].left_out and stack.cell:
            failed = stack.liveness(parts[-1].statements, stack.cell.line)
        replaced = earlier.replaced.keys() | (failed.replaced.keys() - earlier.mentioned)
        protected = scene.under_variables((earlier.read | failed.read) - replaced)
        size_of, roots = scene.snapshot.blocks.bytes_of, scene.graph.variables_named(replaced)
        own = {root: scene.graph.blocks_under([id(root)]) - protected for root in roots}
        large = [targets.of_variable(scene.snapshot, root) for root in roots]
        large = [each for each in large if each.root and self._matters(own[each.root])]
        large.sort(key=lambda target: target.label)
        movable = [each for each in large if not self._leads_to(each, protected)]
        freeing = self._planner.plan("free", movable)
        moving = self._planner.plan("offload", movable)
        moved = scene.graph.blocks_of(moving.moved)
        has_ram = size_of(moved) < host_memory.available().bytes / 2
        staying = freeing.freed - moving.freed - self._planner.plan("clean", []).freed
        if not has_ram or not moved.isdisjoint(protected) or size_of(staying) >= scene.least:
            movable = []
        deleted = [target for target in large if target not in movable]
        commands = [("free", deleted), ("offload", movable)]
        return Fix(tuple(Command(v, tuple(t.label for t in some)) for v, some in commands if some))

    def _matters(self, blocks: set[int]) -> bool:
        """A small tensor can keep a large segment from being given back."""
        memory = self._scene.snapshot.blocks
        unreleasable = sum(memory.stragglers.get(address, 0) for address in blocks)
        return memory.bytes_of(blocks) + unreleasable >= self._scene.room / 30

    def _leads_to(self, target: targets.Target, blocks: set[int]) -> bool:
        snapshot = self._scene.snapshot
        return not blocks.isdisjoint(snapshot.graph.blocks_of(snapshot.tensors_under(target.nodes)))


def merged(fixes: Iterable[Fix]) -> Fix:
    """One command for each verb. A variable that has been deleted cannot be named again."""
    statements: dict[str, None] = {}
    by_verb: dict[str, dict[Argument, None]] = {"clean": {}, "free": {}}
    verbs = set()
    for fix in fixes:
        statements.update(dict.fromkeys(fix.statements))
        for verb, names in fix.commands:
            verbs.add(verb)
            by_verb.setdefault(verb, {}).update(dict.fromkeys(names))
    commands = []
    for verb, wanted in by_verb.items():
        left = [
            n for n in wanted if verb == "free" or targets.start_of(str(n)) not in by_verb["free"]
        ]
        if verb in verbs and (left or not wanted):
            commands.append(Command(verb, tuple(left)))
    return Fix(tuple(commands), tuple(statements))


def without(steps: Fix, variables: Container[str]) -> Fix:
    commands = []
    for verb, names in steps.commands:
        left = tuple(name for name in names if targets.start_of(str(name)) not in variables)
        if left or not names:
            commands.append(Command(verb, left))
    statements = [code for code in steps.statements if targets.start_of(code) not in variables]
    return Fix(tuple(commands), tuple(statements))


def quoted(names: Sequence[object]) -> str:
    return listed([f"`{name}`" for name in names], 6)
