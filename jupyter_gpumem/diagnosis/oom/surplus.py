"""Sort the blocks that were on the card into what the step needed, and what it did not."""

import types
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from ...heap import targets
from ...heap.holders import Search
from ...heap.plans import Planner
from ...heap.roots import Source
from ...results.fixes import Wording
from ...results.holders import GRADIENTS, GRAPH, MODEL_ROLES, PARAMETERS, Holder
from ...tracking.failure import Failure
from . import stale, teardown
from . import step as steps
from .growing import Growing, find_growing
from .ledger import Ledger
from .piles import Pile, PileMaker, in_a_comprehension
from .stack import Stack
from .step import Step

ACTIVATIONS, INPUTS, _UNTRACED = "activations", "inputs", "untraced"


@dataclass(frozen=True)
class Replaced:
    """The variables with GPU memory that another run of the cell would assign anew."""

    names: tuple[str, ...]
    of_this_run: tuple[str, ...]  # those that the failed run had assigned already
    still_held: frozenset[str]  # those whose memory other variables would keep


@dataclass(frozen=True)
class Surplus:
    """In bytes, as they were at the failure."""

    needed: dict[str, int]  # by role
    new_graph: int  # of the activations, those that autograd had saved
    idle: tuple[Holder, ...]  # from earlier cells, and of no use to this one
    piles: tuple[tuple[Pile, int], ...]  # that this cell made, each with its size
    replaced: Replaced
    gradients: tuple[str, int] | None  # a model's, where the step does not train
    old_traceback: int
    untraced: int  # from earlier cells, and not found in time

    @property
    def bytes(self) -> int:
        sizes = [each.bytes for each in self.idle] + [size for _, size in self.piles]
        return sum(sizes) + self.old_traceback + (self.gradients[1] if self.gradients else 0)


class Sorter:
    """What nothing claims, the step needed."""

    def __init__(
        self, stack: Stack, step: Step, search: Search, failure: Failure, wording: Wording
    ) -> None:
        self._stack, self._step, self._search, self._failure = stack, step, search, failure
        self._snapshot, self._graph, self._wording = search.snapshot, search.snapshot.graph, wording
        self._ledger = Ledger(failure, search)
        self._live = {id(value) for value in stack.live_values()}
        self._for_a_rerun = self._graph.blocks_under(
            id(stack.namespace.get(name)) for name in stack.on_a_rerun.read
        )

    def sort(self, of_a_library: Growing | None) -> Surplus:
        ledger, stack = self._ledger, self._stack
        moved = teardown.claim_moved(ledger, stack, self._step)
        needed = self._graph.blocks_under(self._live)
        piles = self._claimed(self._grown(of_a_library))
        piles += self._claimed(stale.variables(ledger, stack, self._graph, needed, self._wording))
        piles += self._claimed(stale.garbage(ledger, stack, self._failure.collected))
        piles += self._claimed(self._of_a_comprehension())
        old_traceback = ledger.claim(self._old_traceback())
        idle, gradients = self._idle(needed | self._for_a_rerun), self._gradients()
        roles = self._roles() + moved
        roles[ACTIVATIONS] += roles[GRAPH]
        return Surplus(
            needed={role: roles[role] for role in (*MODEL_ROLES, INPUTS, ACTIVATIONS)},
            new_graph=roles[GRAPH],
            idle=idle,
            piles=tuple(sorted(piles, key=lambda each: -each[1])),
            replaced=self._replaced(),
            gradients=gradients,
            old_traceback=old_traceback,
            untraced=roles[_UNTRACED],
        )

    def _claimed(self, piles: Iterable[Pile]) -> list[tuple[Pile, int]]:
        return [(pile, size) for pile in piles if (size := self._ledger.claim(pile.blocks))]

    def _grown(self, of_a_library: Growing | None) -> Iterator[Pile]:
        graph, ledger = self._graph, self._ledger
        growing = find_growing(self._stack, self._search)
        avoid = {each.node for each in growing} | graph.autograd_nodes
        in_use = graph.blocks_of(graph.below(self._live - avoid, avoid=avoid))
        candidates = [(each, graph.blocks_under([each.node]) - in_use) for each in growing]
        if of_a_library:  # it has parts of this in its locals, as it adds to it
            candidates.append((of_a_library, graph.blocks_under([of_a_library.node])))
        maker = PileMaker(
            self._stack, self._search, self._step.trains, ledger.earlier, self._wording
        )
        for each, blocks in sorted(candidates, key=lambda item: -ledger.size(item[1])):
            has_grown = ledger.size(blocks - ledger.earlier) >= ledger.least
            if has_grown and (pile := maker.pile(each, blocks)):
                yield pile

    def _of_a_comprehension(self) -> Iterator[Pile]:
        ledger = self._ledger
        if self._step.phase in ("forward", "other"):
            gone = (ledger.gone - ledger.earlier) & ledger.unclaimed.keys()
            sizes = {address: ledger.unclaimed[address] for address in gone}
            yield from in_a_comprehension(self._stack, sizes, self._step.trains)

    def _old_traceback(self) -> set[int]:
        """This error has taken its place, so it has gone, or is garbage."""
        if not self._failure.after_an_error:
            return set()
        garbage = self._graph.garbage
        nodes = self._graph.children[id(garbage)] if garbage else []
        frames = [n for n in nodes if type(self._snapshot.object(n)) is types.FrameType]
        in_frames = self._graph.blocks_under(frames) & self._ledger.under(Source.GARBAGE)
        return (self._ledger.gone | in_frames) & self._ledger.earlier

    def _idle(self, needed: set[int]) -> tuple[Holder, ...]:
        """A library may be using what it holds, so only the user's own and the shell's count."""
        idle: set[int] = set()
        for share in self._search.attribution.shares:
            root, blocks = share.root, (share.blocks.keys() & self._ledger.earlier) - needed
            is_the_users = root.source in (Source.VARIABLE, Source.HIDDEN, Source.GARBAGE)
            if is_the_users and not root.is_traceback and self._ledger.claim(blocks):
                idle |= blocks
        holders = self._search.holders(lambda address, _: address in idle, needed).holders
        return tuple(map(self._without_a_harmful_fix, holders))

    def _without_a_harmful_fix(self, holder: Holder) -> Holder:
        """Where RAM is too small for an offload, the fix deletes what the cell may still add to."""
        for verb, names in holder._fix.commands if holder._fix else ():
            if verb == "free" and not self._stack.words.isdisjoint(names):
                return replace(holder, fix=None, _fix=None)
        return holder

    def _gradients(self) -> tuple[str, int] | None:
        """With code for their model."""
        if self._step.trains or self._step.phase != "forward" or "grad" in self._stack.words:
            return None
        attribution, ledger = self._search.attribution, self._ledger
        for model in steps.models_in_use(self._stack, self._step.phase)[:1]:
            if id(model) in attribution.parent:
                code = attribution.paths_to(id(model))[-1].code
                blocks = self._graph.blocks_under([id(model)]) & ledger.earlier
                if code and (size := ledger.claim(ledger.with_role(blocks, GRADIENTS))):
                    return code, size
        return None

    def _replaced(self) -> Replaced:
        """Another run would make its own beside these, before it lets go of them."""
        graph, size_of, least = self._graph, self._snapshot.blocks.bytes_of, self._ledger.least
        lines, cell = self._stack.on_a_rerun.replaced, self._stack.cell
        roots = sorted(graph.variables_named(lines), key=lambda root: root.label)
        under = {root: graph.blocks_under([id(root)]) - self._for_a_rerun for root in roots}
        large = [root for root in roots if size_of(under[root]) >= least]
        planner = Planner(self._snapshot)
        plan = planner.plan("free", [targets.of_variable(self._snapshot, root) for root in large])
        freed = planner.freed_if_nothing_unseen(plan) | planner.plan("clean", []).freed
        return Replaced(
            names=tuple(root.label for root in large),
            of_this_run=tuple(r.label for r in large if cell and lines[r.label] < cell.line),
            still_held=frozenset(r.label for r in large if size_of(under[r] - freed) >= least),
        )

    def _roles(self) -> Counter[str]:
        found: Counter[str] = Counter()
        for address, size in self._ledger.unclaimed.items():
            found[self._role_of(address)] += size
        return found

    def _role_of(self, address: int) -> str:
        role, is_earlier = self._ledger.role.get(address), address in self._ledger.earlier
        if role in MODEL_ROLES:
            return role
        if role is not None and is_earlier:
            return INPUTS
        if role is not None:
            return GRAPH if role == GRAPH else ACTIVATIONS
        if is_earlier and not self._snapshot.complete:
            return _UNTRACED
        # A model that was being built has gone with the error.
        return PARAMETERS if self._step.phase == "loading" and not is_earlier else ACTIVATIONS
