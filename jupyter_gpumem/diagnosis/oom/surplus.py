"""Sort the blocks that were on the card into what the step needed, and what it did not."""

import bisect
import types
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ...heap import targets
from ...heap.holders import Search
from ...heap.paths import retention_paths
from ...heap.plans import Planner
from ...heap.roots import Source as RootSource
from ...pytorch import models, tensors
from ...results.fixes import Wording
from ...results.holders import GRADIENTS, GRAPH, MODEL_ROLES, OPTIMIZER_STATE, PARAMETERS, Holder
from ...tracking.failure import Failure
from ...units import MIB, listed
from ..code import edits
from ..code.source import Place
from . import piles
from . import step as steps
from .growing import Growing, find_growing
from .piles import Pile, PileMaker
from .stack import Stack
from .step import Step

ACTIVATIONS, INPUTS, UNTRACED = "activations", "inputs", "untraced"


@dataclass(frozen=True)
class Surplus:
    """In bytes, as they were at the failure."""

    needed: dict[str, int] = field(default_factory=dict)  # by role
    new_graph: int = 0  # of the activations, those that autograd had saved
    idle: tuple[Holder, ...] = ()  # from earlier cells, and of no use to this one
    piles: tuple[tuple[Pile, int], ...] = ()  # that this cell made, each with its size
    replaced: tuple[str, ...] = ()  # variables with GPU memory that another run would replace
    still_held: frozenset[str] = frozenset()  # those of them whose memory others would keep
    gradients: tuple[str, int] | None = None  # a model's, where the step does not train
    old_traceback: int = 0
    untraced: int = 0  # from earlier cells, and not found in time

    @property
    def from_earlier(self) -> int:
        gradients = self.gradients[1] if self.gradients else 0
        return sum(each.bytes for each in self.idle) + gradients + self.old_traceback

    @property
    def bytes(self) -> int:
        return self.from_earlier + sum(size for _, size in self.piles)


class Sorter:
    """Each block goes to the first that claims it. What none claims, the step needed."""

    def __init__(
        self, stack: Stack, step: Step, search: Search, failure: Failure, wording: Wording
    ) -> None:
        self._stack, self._step, self._search, self._failure = stack, step, search, failure
        self._snapshot, self._graph, self._wording = search.snapshot, search.snapshot.graph, wording
        self._unclaimed = dict(failure.sizes)
        self._least = max(MIB, sum(failure.sizes.values()) // 100)
        sizes = self._snapshot.blocks.sizes
        self._gone = {at for at, size in failure.sizes.items() if sizes.get(at) != size}
        self._live = self._nodes(id(value) for value in stack.live_values())
        self._role = {
            address: search.attribution.role[node]
            for share in search.attribution.shares
            for address, node in share.blocks.items()
        }

    def sort(self, of_a_library: Growing | None) -> Surplus:
        moved_off = self._moved_off()
        growing = find_growing(self._stack, self._search)
        found = list(self._grown([of_a_library, *growing] if of_a_library else growing))
        needed = self._graph.blocks_under(self._live)
        found += self._stale(needed)
        needed |= self._graph.blocks_under(self._variables(self._stack.on_a_rerun.read))
        old_traceback = self._claim(self._old_traceback())
        idle, gradients = self._idle(needed), self._gradients()
        replaced, still_held = self._replaced()
        roles = self._roles() + moved_off
        return Surplus(
            needed={role: roles[role] for role in (*MODEL_ROLES, INPUTS)}
            | {ACTIVATIONS: roles[ACTIVATIONS] + roles[GRAPH]},
            new_graph=roles[GRAPH],
            idle=idle,
            piles=tuple(sorted(found, key=lambda each: -each[1])),
            replaced=replaced,
            still_held=still_held,
            gradients=gradients,
            old_traceback=old_traceback,
            untraced=roles[UNTRACED],
        )

    def _nodes(self, nodes: Iterable[int]) -> set[int]:
        return self._graph.parents.keys() & set(nodes)

    def _variables(self, names: Iterable[str]) -> set[int]:
        return self._nodes(id(self._snapshot.namespace.get(name)) for name in names)

    def _size(self, blocks: Iterable[int]) -> int:
        return sum(self._unclaimed.get(address, 0) for address in blocks)

    def _claim(self, blocks: Iterable[int]) -> int:
        """Their size, unless that is too little to speak of."""
        blocks = self._unclaimed.keys() & set(blocks)
        if self._size(blocks) < self._least:
            return 0
        return sum(self._unclaimed.pop(address) for address in blocks)

    def _moved_off(self) -> Counter[str]:
        """What a framework has taken off the card since the failure, by role."""
        found: Counter[str] = Counter()
        if not steps.has_torn_down(self._stack):
            return found
        reader = tensors.reader()
        weights = models.weights(steps.models_in_use(self._stack, self._step.phase))
        by_role = {
            PARAMETERS: weights,
            GRADIENTS: [each for each in map(reader.grad, weights) if each is not None],
            OPTIMIZER_STATE: [
                t for o in steps.optimizers(self._stack) for t in models.state_tensors(o)
            ],
        }
        # A graph that has saved a weight still has its old block.
        saved = {at for at in self._unclaimed if self._role.get(at) == GRAPH}
        gone = sorted(self._gone | saved, key=self._unclaimed.__getitem__)
        for role, members in by_role.items():
            for tensor in members:
                if reader.card(tensor) is None and (block := self._block_for(tensor, gone)):
                    found[role] += self._unclaimed.pop(block)
        return found

    def _block_for(self, tensor: object, gone: list[int]) -> int | None:
        """A block is up to 1 MiB larger than its tensor."""
        size = tensors.reader().visible_bytes(tensor)
        position = bisect.bisect_left(gone, size, key=self._unclaimed.__getitem__)
        if position == len(gone) or self._unclaimed[gone[position]] > size + MIB:
            return None
        return gone.pop(position)

    def _grown(self, growing: list[Growing]) -> Iterator[tuple[Pile, int]]:
        graph, earlier = self._graph, self._failure.earlier
        avoid = {each.node for each in growing} | graph.autograd_nodes
        in_use = graph.blocks_of(graph.below(self._live - avoid, avoid=avoid))
        maker = PileMaker(self._stack, self._search, self._step.trains, earlier, self._wording)
        candidates = []
        for each in growing:
            blocks = graph.blocks_under([each.node])
            # A library that is adding to its own has parts of it in its locals.
            candidates.append((each, blocks if each.label else blocks - in_use))
        for each, blocks in sorted(candidates, key=lambda item: -self._size(item[1])):
            if self._size(blocks - earlier) >= self._least and (pile := maker.pile(each, blocks)):
                yield pile, self._claim(blocks)
        if self._step.phase in ("forward", "other"):
            gone = {at: n for at, n in self._unclaimed.items() if at in self._gone - earlier}
            for pile in piles.in_a_comprehension(self._stack, gone, self._step.trains):
                if size := self._claim(pile.blocks):
                    yield pile, size

    def _stale(self, needed: set[int]) -> Iterator[tuple[Pile, int]]:
        """What this cell made and was done with: the last round's values, and garbage."""
        graph, stack = self._graph, self._stack
        scopes = []
        for call, place in reversed(stack.users):
            if use := stack.in_function(call):
                scopes.append((place, {name: call.locals.get(name) for name in use.replaced}))
        if stack.cell:
            names = stack.on_a_rerun.replaced.keys() - stack.at_the_failure.read
            scopes.append((stack.cell, {name: stack.namespace.get(name) for name in names}))
        for place, variables in scopes:
            under = {n: graph.blocks_under(self._nodes([id(v)])) for n, v in variables.items()}
            under = {n: blocks - needed - self._failure.earlier for n, blocks in under.items()}
            large = sorted(name for name in under if self._size(under[name]) >= self._least)
            blocks = {address for name in large for address in under[name]}
            if large:
                yield self._done_with(place, large, blocks), self._claim(blocks)
        loops = [(place, place.loops[-1]) for _, place in stack.users if place.loops]
        garbage = (self._blocks_of(RootSource.GARBAGE) | self._collected()) - self._failure.earlier
        if loops and self._size(garbage) >= self._least:
            place, loop = loops[0]
            change = edits.put_before_statement(place.source, loop.body[0], self._collection)
            what = "earlier rounds' garbage, which waits for the collector"
            yield Pile(what, frozenset(garbage), change), self._claim(garbage)

    def _collected(self) -> set[int]:
        """Blocks that have gone, up to the amount that collections have freed since."""
        found, left = set(), self._failure.collected
        for address in sorted(self._gone, key=lambda at: -self._failure.sizes[at]):
            if self._failure.sizes[address] <= left:
                found.add(address)
                left -= self._failure.sizes[address]
        return found

    def _old_traceback(self) -> set[int]:
        """This error has taken its place, so it has gone, or is garbage."""
        if not self._failure.after_an_error:
            return set()
        garbage = self._graph.garbage
        nodes = self._graph.children[id(garbage)] if garbage else []
        frames = [n for n in nodes if type(self._snapshot.object(n)) is types.FrameType]
        in_frames = self._graph.blocks_under(frames) & self._blocks_of(RootSource.GARBAGE)
        return (self._gone | in_frames) & self._failure.earlier

    @property
    def _collection(self) -> str:
        return "gc.collect()" if "gc" in self._snapshot.namespace else "import gc; gc.collect()"

    def _done_with(self, place: Place, names: list[str], blocks: set[int]) -> Pile:
        quoted = listed([f"`{name}`" for name in names])
        is_graph = 2 * self._size(at for at in blocks if self._role.get(at) == GRAPH) > self._size(
            blocks
        )
        if place is self._stack.cell and set(names) - self._stack.at_the_failure.replaced.keys():
            what = f"{quoted}, which this cell had made and no longer used"
            offload = self._wording.mention("offload", *names).strip("`")
            change = (
                edits.put_before(place, offload) + f", or `del {', '.join(names)}` if you are done"
            )
        else:
            what = f"the last {'round' if place.loops else 'step'}'s {quoted}, about to be replaced"
            code = " = ".join([*names, "None"])
            if any(self._role.get(address) == PARAMETERS for address in blocks):
                code += f"; {self._collection}"  # optimizers and trainers are in cycles
            change = edits.put_before(place, code)
        return Pile(what, frozenset(blocks), change, is_graph=is_graph, is_stale=True)

    def _blocks_of(self, source: RootSource) -> set[int]:
        shares = [each for each in self._search.attribution.shares if each.root.source is source]
        return {address for share in shares for address in share.blocks}

    def _idle(self, needed: set[int]) -> tuple[Holder, ...]:
        """A library may be using what it holds, so only the user's own and the shell's count."""
        sources = (RootSource.VARIABLE, RootSource.HIDDEN, RootSource.GARBAGE)
        found: list[int] = []
        for share in self._search.attribution.shares:
            blocks = (share.blocks.keys() & self._failure.earlier) - needed
            if share.root.source in sources and not share.root.is_traceback and self._claim(blocks):
                found += blocks
        idle = set(found)
        return self._search.holders(lambda address, _: address in idle, needed).holders

    def _gradients(self) -> tuple[str, int] | None:
        if self._step.trains or self._step.phase != "forward":
            return None
        model = steps.models_in_use(self._stack, self._step.phase)[0]
        if id(model) not in self._graph.parents or "grad" in self._stack.words:
            return None
        path = retention_paths(self._snapshot, *self._search.attribution.chain_to(id(model)))[-1]
        blocks = self._graph.blocks_under([id(model)]) & self._failure.earlier
        gradients = [address for address in blocks if self._role.get(address) == GRADIENTS]
        size = self._claim(gradients) if path.code else 0
        return (path.code, size) if path.code and size else None

    def _replaced(self) -> tuple[tuple[str, ...], frozenset[str]]:
        """Another run would make its own beside these, before it lets go of them."""
        graph, sizes = self._graph, self._snapshot.blocks
        kept = graph.blocks_under(self._variables(self._stack.on_a_rerun.read))
        roots = [r for r in graph.variables_named(self._stack.on_a_rerun.replaced) if r.is_nameable]
        under = {root: graph.blocks_under([id(root)]) - kept for root in roots}
        large = [root for root in roots if sizes.bytes_of(under[root]) >= self._least]
        planner = Planner(self._snapshot)
        plan = planner.plan("free", [targets.of_variable(self._snapshot, root) for root in large])
        freed = planner.freed_if_nothing_unseen(plan) | planner.plan("clean", []).freed
        held = [r for r in large if sizes.bytes_of(under[r] - freed) >= self._least]
        return tuple(sorted(r.label for r in large)), frozenset(root.label for root in held)

    def _roles(self) -> Counter[str]:
        found: Counter[str] = Counter()
        for address, size in self._unclaimed.items():
            role = None if address in self._gone else self._role.get(address)
            if role is None and not self._snapshot.complete and address in self._failure.earlier:
                found[UNTRACED] += size
                continue
            if role is None and self._step.phase == "loading":  # of a model that was being built
                role = PARAMETERS
            if role not in MODEL_ROLES and address in self._failure.earlier and role:
                role = INPUTS
            found[role if role in (*MODEL_ROLES, INPUTS, GRAPH) else ACTIVATIONS] += size
        return found
