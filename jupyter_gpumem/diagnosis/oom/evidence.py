"""The blocks that were there at the failure. Each goes to the first question that claims it."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from ...holders.roots import Source
from ...holders.search import Search
from ...pytorch import models, tensors
from ...results.fixes import Wording
from ...results.holders import GRADIENTS, GRAPH, MODEL_ROLES, OPTIMIZER_STATE, PARAMETERS
from ...tracking.failure import Failure
from ...units import MIB
from ..code import loop_lengths as rounds
from .stack import Stack
from .step import Step

ACTIVATIONS, INPUTS, UNTRACED = "activations", "inputs", "untraced"


class Scene:
    """What no question claims, the step needed."""

    def __init__(
        self,
        failure: Failure,
        facts: dict[str, int],
        search: Search,
        stack: Stack,
        wording: Wording,
        lengths: dict[str, int],
    ) -> None:
        self.failure, self.search, self.stack, self.wording = failure, search, stack, wording
        self.snapshot, self.graph = search.snapshot, search.snapshot.graph
        self.step = Step(stack, self.snapshot, failure.request.device)
        self.lengths = lengths  # These are the lengths that lists had as the cell began.
        self.requested, self.facts = failure.request.size, facts
        self.unclaimed = dict(failure.sizes)
        self.new = failure.sizes.keys() - failure.earlier
        now = self.snapshot.blocks.sizes
        self.gone = {at for at, size in failure.sizes.items() if now.get(at) != size}
        held = facts.get("reserved", sum(failure.sizes.values())) + facts.get("free", 0)
        self.room = min(held, facts.get("allowed", held))  # PyTorch could have had this much.
        self.least = max(MIB, self.room // 100)  # Less than this is not worth a word.

    def size(self, blocks: Iterable[int]) -> int:
        return sum(self.unclaimed.get(address, 0) for address in blocks)

    def claim(self, blocks: Iterable[int]) -> int:
        """Their size, or 0 if that is too little to speak of."""
        blocks = self.unclaimed.keys() & set(blocks)
        if self.size(blocks) < self.least:
            return 0
        return sum(self.unclaimed.pop(address) for address in blocks)

    def under(self, values: Iterable[Any]) -> set[int]:
        return self.graph.blocks_under(map(id, values))

    def under_variables(self, names: Iterable[str]) -> set[int]:
        return self.under(self.stack.namespace.get(name) for name in names)

    def parent_of(self, node: int) -> Any:
        """The object through which a node was given to its holder."""
        return self.snapshot.object(self.search.attribution.parent.get(node, 0))

    def attributed_to(self, source: Source) -> set[int]:
        shares = self.search.attribution.shares
        return {at for share in shares if share.root.source is source for at in share.blocks}

    def code_for(self, value: object) -> str | None:
        """An expression that gives it, if it leads to GPU memory and a variable leads to it."""
        node, attribution = id(value), self.search.attribution
        return attribution.paths_to(node)[-1].code if node in attribution.parent else None

    @cached_property
    def longest_loader(self) -> float:
        """Where a library runs the loop, that has at most as many rounds as a data loader."""
        objects = list(self.snapshot.index.objects.values())
        return max(map(rounds.length, filter(rounds.is_a_loader, objects)), default=math.inf)

    @cached_property
    def trains(self) -> bool:
        if self.step.phase in ("backward", "optimizer"):
            return True
        has_a_graph = self.failure.request.grad_enabled or self.step.phase != "forward"
        return has_a_graph and self.step.cell_asks_for_gradients

    @cached_property
    def model_blocks(self) -> dict[int, str]:
        """The weights in use, with their gradients and optimizer state."""
        reader, step = tensors.reader(), self.step
        state = [tensor for each in step.optimizers for tensor in models.state_tensors(each)]
        by_role = {
            PARAMETERS: step.weights,
            GRADIENTS: list(map(reader.grad, step.weights)),
            OPTIMIZER_STATE: state,
        }
        found = dict(self.failure.roles)
        for role, members in by_role.items():
            found |= dict.fromkeys(self.graph.blocks_of(map(id, members)), role)
        return found

    @cached_property
    def in_the_model(self) -> set[int]:
        """The nodes that the running model has in its local variables."""
        starts = {id(value) for call in self.step.inner_calls for value in call.locals.values()}
        modules = {node for node in self.graph.children if self.snapshot.is_module(node)}
        callables = {n for n in starts if callable(self.snapshot.object(n))}
        return self.graph.below(starts - modules - callables, avoid=modules)

    @cached_property
    def _role_by_attribution(self) -> dict[int, str]:
        attribution = self.search.attribution
        blocks = (item for share in attribution.shares for item in share.blocks.items())
        return {at: attribution.role[node] for at, node in blocks if at not in self.gone}

    def role_of(self, address: int) -> str:
        role = self.model_blocks.get(address) or self._role_by_attribution.get(address)
        if role in MODEL_ROLES and (address in self.model_blocks or address in self.new):
            return role
        if address not in self.new and (role or not self.snapshot.complete):
            return INPUTS if role else UNTRACED
        if role == GRAPH:
            return GRAPH
        # A model that was being built has gone with the error.
        return (
            PARAMETERS
            if role is None and self.step.phase == "loading" and address in self.new
            else ACTIVATIONS
        )

    @property
    def needed(self) -> Counter[str]:
        """The unclaimed bytes, by role."""
        found: Counter[str] = Counter()
        for address, size in self.unclaimed.items():
            found[self.role_of(address)] += size
        return found

    @property
    def working(self) -> int:
        """The activations so far."""
        needed = self.needed
        return needed[ACTIVATIONS] + needed[GRAPH]

    @property
    def weights(self) -> int:
        """With those that were still to be put on the GPU."""
        # transformers first asks for all weights at once, before it ties those that are one.
        if self.stack.has("caching_allocator_warmup"):
            return self.requested
        return max(models.total_bytes(self.step.weights), self.needed[PARAMETERS])

    @property
    def fixed_need(self) -> int:
        """What the step needs whatever its batch."""
        use = self.step.optimizer_use
        if not self.trains or self.step.phase in ("loading", "checkpoint"):
            return self.weights + self.needed[INPUTS]
        return self.weights + self.needed[INPUTS] + use.trained + use.state + use.temporary

    @property
    def least_need(self) -> int:
        """A failure shows only how far the step had got."""
        return max(sum(self.unclaimed.values()) + self.requested, self.fixed_need)
