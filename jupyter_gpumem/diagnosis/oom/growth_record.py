"""Something that has grown while the cell ran, and what the heap and the loops say of it."""

import ast
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...holders.paths import RetentionPath
from ...holders.roots import Root
from ...interpreter.objects import is_a, items_of, own_attributes
from ...interpreter.source import identifier, words_in
from ...pytorch import tensors
from ...results.fixes import Command, Fix
from ..code.flow import Site, unpacked
from ..code.loop_lengths import LoopLengths
from .evidence import Evidence
from .findings import NO_STEPS

_MOST_LEVELS = 6


@dataclass(eq=False)
class Growth:
    """A container that has grown, or a tensor whose graph spans many steps."""

    evidence: Evidence
    node: int
    lists: list[int]  # The items are in these: the container itself, or a dict's lists.
    blocks: set[int]
    count: int  # It has this many items or steps.

    @property
    def bytes(self) -> int:
        return self.evidence.size(self.blocks)

    @property
    def value(self) -> Any:
        return self.evidence.snapshot.object(self.node)

    @property
    def root(self) -> Root:
        return self.evidence.search.attribution.chain_to(self.node)[0]

    @property
    def path(self) -> RetentionPath:
        return self.evidence.search.attribution.paths_to(self.node)[-1]

    @property
    def items(self) -> list[Any]:
        items: list[Any] = []
        for node in self.lists:
            items += items_of(self.evidence.snapshot.object(node))
        return items

    @cached_property
    def inside(self) -> set[int]:
        """The nodes that the user's code can reach from it, which leaves out autograd's."""
        return self.evidence.snapshot.below_in_python([self.node])

    @cached_property
    def has_graphs(self) -> bool:
        return not self.evidence.snapshot.index.tensors_with_graphs.isdisjoint(self.inside)

    @cached_property
    def visible_bytes(self) -> int:
        """The bytes of its tensors' elements. A slice has fewer than the block that it keeps."""
        snapshot = self.evidence.snapshot
        on_the_gpu = self.inside & snapshot.index.tensors & snapshot.graph.block_of.keys()
        return sum(map(tensors.reader().visible_bytes, map(snapshot.object, on_the_gpu)))

    @cached_property
    def names(self) -> set[str]:
        """The code's names for it, or else for the nearest object that has it."""
        return next(iter(names_upwards(self.evidence, self.node)), set())

    @cached_property
    def mentions(self) -> list[Site]:
        return self.evidence.stack.flow.mentions_of(self.names)

    @cached_property
    def backward_passes(self) -> list[Site]:
        """The code that takes a gradient through it, and so needs its graphs."""
        if not self.evidence.trains or not self.has_graphs:
            return []
        flow = self.evidence.stack.flow
        return flow.backward_passes(self.mentions, self.evidence.step.library_trains)

    @cached_property
    def total_iterations(self) -> float:
        """Multiply the lengths of the loops that fill it, out to the code that makes it anew."""
        stack = self.evidence.stack
        step = self.evidence.step
        filling = []
        for loop in step.outer_loops:
            if self.names & stack.flow.words_behind(loop):
                filling.append(loop)
        if not filling:  # A hook fills it in every loop, although none of them mentions it.
            filling = step.outer_loops
        total = 1.0
        for place in reversed(step.outer_places):
            for loop in reversed(place.loops):
                if loop not in filling:
                    continue
                if self._is_made_in(loop):
                    return total
                total *= LoopLengths(place.source, stack.value_of).of_loop(loop)
            if place.function and self._is_made_in(place.function):
                break
        if total > 1:
            return total
        return self.evidence.longest_loader

    def size_at_the_end(self, size_now: int) -> float:
        """It is infinite if the number of iterations is not known."""
        return size_now / self.count * self.total_iterations

    @cached_property
    def emptying(self) -> Fix:
        """The steps that free what the failed run has put in, unless the cell starts afresh."""
        root = self.root
        if not root.is_nameable or root.label in self.evidence.stack.on_a_rerun.replaced:
            return NO_STEPS
        attribution = self.evidence.search.attribution
        codes = [attribution.paths_to(node)[-1].code for node in self.lists]
        if codes and all(codes) and self._would_be_filled_again():
            return Fix((), tuple(f"{code}.clear()" for code in codes))
        verb = "detach" if self.has_graphs else "offload"
        return Fix((Command(verb, (self.path.text,)),))

    def _would_be_filled_again(self) -> bool:
        """Whether a rerun would make all the items again, so that clearing them loses nothing."""
        evidence = self.evidence
        # Training goes on from where it was, and an iterator does not start again.
        if evidence.trains or math.isinf(self.total_iterations):
            return False
        for node in self.lists:
            if type(evidence.snapshot.object(node)) not in (list, dict):
                return False
        blocks = evidence.blocks_under(map(evidence.snapshot.object, self.lists))
        is_all_new = blocks - evidence.model_blocks.keys() <= evidence.new
        return is_all_new and all(map(evidence.leads_to_the_gpu, self.items))

    def _is_made_in(self, scope: ast.AST) -> bool:
        for node in ast.walk(scope):
            if isinstance(node, ast.Assign) and self.names.isdisjoint(words_in(node.value)):
                targets = map(identifier, unpacked(node.targets[0]))
                if not self.names.isdisjoint(targets):
                    return True
        return False


def names_upwards(evidence: Evidence, node: int) -> list[set[str]]:
    """List the code's names for a node, and then for each object above it that has any."""
    levels = []
    for _ in range(_MOST_LEVELS):
        mentioned = _names_for(evidence, node) & evidence.stack.flow.words
        if mentioned:
            levels.append(mentioned)
        node = evidence.search.attribution.parent.get(node, 0)
        if node not in evidence.graph.parents or node in evidence.graph.roots:
            break
    return levels


def _names_for(evidence: Evidence, node: int) -> set[str]:
    """Find the variables, attributes and keys whose value is this node."""
    names = set()
    for call in evidence.stack.calls:
        names |= _keys_of(node, call.locals.items())
    for parent in set(evidence.graph.parents[node]):
        if parent in evidence.graph.roots:
            names.add(evidence.graph.roots[parent].label)
            continue
        owner = evidence.snapshot.object(parent)
        if is_a(owner, dict):
            names |= _keys_of(node, dict.items(owner))
        else:
            names |= _keys_of(node, own_attributes(owner).items())
    return names


def _keys_of(node: int, entries: Iterable[tuple[Any, Any]]) -> set[str]:
    return {key for key, value in entries if id(value) == node and type(key) is str}


def name_of(evidence: Evidence, node: int) -> str:
    """Name a node in the user's own words, which leave out a library's private attributes."""
    paths = evidence.search.attribution.paths_to(node)
    text = paths[-1].text
    if paths[-1].attribute == "queue" and len(paths) > 1:  # The user knows only the `Queue`.
        text = paths[-2].text
    if text.startswith("last traceback") or "hook" in text:
        text = text.rpartition(" → ")[2]
    # A local variable's path reads like `outputs in evaluate()[3]`.
    name, _, function = text.partition(" in ")
    function, _, rest = function.partition("()")
    name = f"{name}{rest}".partition("._")[0].partition(" … ")[0]
    if function:
        return f"`{name}` in `{function}()`"
    return f"`{name}`"
