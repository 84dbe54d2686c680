"""The blocks that were on the GPU at the failure, and what is known about each."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from ...holders.roots import Source
from ...holders.search import Search
from ...pytorch import models, tensors
from ...pytorch.stacks import Phase
from ...results.fixes import Wording
from ...results.holders import GRADIENTS, GRAPH, MODEL_ROLES, OPTIMIZER_STATE, PARAMETERS
from ...tracking.failure import Failure
from ...units import MIB
from ..code import loop_lengths
from .stack import Stack, local_values
from .step import Step

ACTIVATIONS = "activations"
INPUTS = "inputs"
UNTRACED = "untraced"
NATIVE = "native"  # An earlier cell allocated it, and no Python object holds it.


class Evidence:
    """Each block goes to the first check that claims it. The step needed all the others.

    A block is known by its address, and a node of the heap by its object's `id`.
    """

    def __init__(
        self,
        failure: Failure,
        facts: dict[str, int],
        search: Search,
        stack: Stack,
        wording: Wording,
        start_lengths: dict[str, int],
    ) -> None:
        self.failure = failure
        self.facts = facts  # The error's message states these numbers.
        self.search = search
        self.stack = stack
        self.wording = wording
        self.start_lengths = start_lengths  # The lists had these lengths as the cell began.
        self.snapshot = search.snapshot
        self.graph = search.snapshot.graph
        self.step = Step(stack, self.snapshot, failure.request.device)
        self.requested = failure.request.size

        self.unclaimed = dict(failure.sizes)
        now = self.snapshot.blocks.sizes
        # These have been freed since the failure.
        self.gone = {address for address, size in failure.sizes.items() if now.get(address) != size}
        # The failed cell allocated these.
        self.new = (failure.sizes.keys() - failure.earlier) | self._graphs_of_this_cell()

        available = facts.get("reserved", sum(failure.sizes.values())) + facts.get("free", 0)
        self.capacity = min(available, facts.get("allowed", available))  # PyTorch had this much.
        self.least_to_report = max(MIB, self.capacity // 100)

    def _graphs_of_this_cell(self) -> set[int]:
        """Find the blocks in the graphs under the variables that the cell has already assigned.

        A second run of a cell can put them at the very addresses that the first run has freed.
        """
        if self.stack.cell is None:
            return set()
        assigned = self.stack.on_a_rerun.replaced_before(self.stack.cell.line)
        attribution = self.search.attribution
        blocks = set()
        for share in attribution.shares:
            if share.root.source is not Source.VARIABLE or share.root.label not in assigned:
                continue
            for address, node in share.blocks.items():
                if attribution.role[node] == GRAPH:
                    blocks.add(address)
        return blocks & self.failure.sizes.keys()

    def size(self, blocks: Iterable[int]) -> int:
        """Add up those of the blocks that are still unclaimed."""
        return sum(self.unclaimed.get(address, 0) for address in blocks)

    def claim(self, blocks: Iterable[int]) -> int:
        """Take the blocks and return their size. If that is too little to report, return 0."""
        blocks = self.unclaimed.keys() & set(blocks)
        if self.size(blocks) < self.least_to_report:
            return 0
        return sum(map(self.unclaimed.pop, blocks))

    def blocks_under(self, values: Iterable[Any]) -> set[int]:
        return self.graph.blocks_under(map(id, values))

    def blocks_under_variables(self, names: Iterable[str]) -> set[int]:
        return self.blocks_under(map(self.stack.namespace.get, names))

    def leads_to_the_gpu(self, value: object) -> bool:
        return id(value) in self.graph.parents

    def parent_of(self, node: int) -> Any:
        """Return the object before this node on the path from its holder."""
        return self.snapshot.object(self.search.attribution.parent.get(node, 0))

    def garbage(self) -> set[int]:
        blocks: set[int] = set()
        for share in self.search.attribution.shares:
            if share.root.source is Source.GARBAGE:
                blocks.update(share.blocks)
        return blocks

    def code_for(self, value: object) -> str | None:
        """Return an expression for the value, if it leads to GPU memory and a variable has it."""
        attribution = self.search.attribution
        if id(value) not in attribution.parent:
            return None
        return attribution.paths_to(id(value))[-1].code

    @cached_property
    def longest_loader(self) -> float:
        """A loop that a library runs has at most as many iterations as a data loader."""
        loaders = filter(loop_lengths.is_a_loader, list(self.snapshot.index.objects.values()))
        return max(map(loop_lengths.length, loaders), default=math.inf)

    @cached_property
    def trains(self) -> bool:
        if self.step.phase in (Phase.BACKWARD, Phase.OPTIMIZER):
            return True
        if self.step.phase is Phase.FORWARD and not self.failure.request.grad_enabled:
            return False
        return self.step.cell_asks_for_gradients

    @cached_property
    def model_blocks(self) -> dict[int, str]:
        """The roles of the blocks of the weights in use, their gradients and optimizer state."""
        tensors_by_role = {
            PARAMETERS: self.step.weights,
            GRADIENTS: list(map(tensors.reader().grad, self.step.weights)),
            OPTIMIZER_STATE: self.step.optimizer_state,
        }
        roles = dict(self.failure.roles)
        for role, members in tensors_by_role.items():
            roles |= dict.fromkeys(self.graph.blocks_of(map(id, members)), role)
        return roles

    @cached_property
    def in_the_model(self) -> set[int]:
        """The nodes that the running model has in its local variables."""
        modules = set(filter(self.snapshot.is_module, self.graph.children))
        starts = set()
        for node in set(map(id, local_values(self.step.inner_calls))) - modules:
            if not callable(self.snapshot.object(node)):
                starts.add(node)
        return self.graph.below(starts, avoid=modules)

    @cached_property
    def _roles_on_the_heap(self) -> dict[int, str]:
        attribution = self.search.attribution
        roles = {}
        for share in attribution.shares:
            for address, node in share.blocks.items():
                if address not in self.gone:
                    roles[address] = attribution.role[node]
        return roles

    def role_of(self, address: int) -> str:
        role = self.model_blocks.get(address) or self._roles_on_the_heap.get(address)
        is_new = address in self.new
        if role in MODEL_ROLES and (address in self.model_blocks or is_new):
            return role
        if not is_new and role:
            return INPUTS
        if not is_new and not self.snapshot.complete:
            return UNTRACED
        if not is_new and address not in self.gone:
            return NATIVE
        if role == GRAPH:
            return GRAPH
        if role is None and is_new and self.step.loads_weights:
            return PARAMETERS  # The model that was being built has gone with the error.
        return ACTIVATIONS

    def bytes_by_role(self, blocks: Iterable[int]) -> Counter[str]:
        amounts: Counter[str] = Counter()
        for address in blocks:
            amounts[self.role_of(address)] += self.unclaimed.get(address, 0)
        return amounts

    @property
    def needed(self) -> Counter[str]:
        """The unclaimed bytes, by role."""
        return self.bytes_by_role(self.unclaimed)

    @property
    def activations(self) -> int:
        """The bytes of the step's activations so far."""
        needed = self.needed
        return needed[ACTIVATIONS] + needed[GRAPH]

    @property
    def weights(self) -> int:
        """The bytes of the weights, including those that were still to be put on the GPU."""
        # transformers first asks for the memory of all the weights at once.
        if self.stack.has("caching_allocator_warmup"):
            return self.requested
        return max(models.total_bytes(self.step.weights), self.needed[PARAMETERS])

    @property
    def fixed_need(self) -> int:
        """The bytes that the step needs whatever its batch."""
        need = self.weights + self.needed[INPUTS]
        if self.trains and self.step.phase is not Phase.LOADING:
            use = self.step.optimizer_use
            need += use.trained + use.state + use.temporary
        return need

    @property
    def least_need(self) -> int:
        """The step may need more than this, since a failure shows only how far it had got."""
        return max(sum(self.unclaimed.values()) + self.requested, self.fixed_need)
