"""What must be freed before the cells run again, and how to do that with the least loss."""

from collections.abc import Iterable, Sequence

from ...heap import targets
from ...heap.plans import Planner
from ...heap.roots import Source as RootSource
from ...interpreter.objects import is_a
from ...pytorch import tensors
from ...results.fixes import Argument, Command, Fix
from ...system import host_memory
from ...units import listed
from ..code.reruns import Reruns
from ..code.source import Source
from .scene import Scene


class Room:
    """A rerun would make its variables' new values beside the old ones."""

    def __init__(self, scene: Scene) -> None:
        self._scene, self._planner = scene, Planner(scene.snapshot)
        reader, stack = tensors.reader(), scene.stack
        stateful = {root.label for root in scene.graph.roots_from(RootSource.VARIABLE)}
        for name, value in list(stack.namespace.items()):
            if is_a(value, reader.module_type, reader.optimizer_type):
                stateful.add(name)
        self.reruns = Reruns(stack.notebook, stack.code, stack.on_a_rerun.mentioned, stateful)
        self._known: dict[tuple[Source, ...], Fix] = {}

    def before(self, cells: Sequence[Source]) -> Fix:
        if tuple(cells) not in self._known:
            self._known[tuple(cells)] = self._plan(cells)
        return self._known[tuple(cells)]

    def _plan(self, cells: Sequence[Source]) -> Fix:
        """The old values go to CPU RAM if they can, so that nothing is lost until the rerun."""
        scene, stack = self._scene, self._scene.stack
        statements = [statement for cell in cells[:-1] for statement in cell.tree.body]
        earlier, failed = stack.liveness(statements, 10**9), stack.on_a_rerun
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


def quoted(names: Sequence[object]) -> str:
    return listed([f"`{name}`" for name in names], 6)
