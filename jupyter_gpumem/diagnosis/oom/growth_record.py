"""Something that has grown while the cell ran, and what the heap and the loops say of it."""

import ast
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...holders.paths import RetentionPath
from ...holders.roots import Root
from ...interpreter.objects import is_a, items_of, own_attributes
from ...interpreter.source import identifier, words_in
from ...pytorch import tensors
from ...results.fixes import Command, Fix
from ..code import loop_lengths as rounds
from ..code.flow import Site, unpacked
from .findings import NO_STEPS
from .evidence import Scene

_MOST_LEVELS = 6


@dataclass(eq=False)
class Grown:
    """A container, or a tensor whose graph spans many steps."""

    scene: Scene
    node: int
    lists: list[int]  # The items are in these: the container itself, or a dict's lists.
    blocks: set[int]
    count: int  # It has this many items or steps.

    @property
    def bytes(self) -> int:
        return self.scene.size(self.blocks)

    @property
    def root(self) -> Root:
        return self.scene.search.attribution.chain_to(self.node)[0]

    @property
    def path(self) -> RetentionPath:
        return self.scene.search.attribution.paths_to(self.node)[-1]

    @property
    def items(self) -> list[Any]:
        return [item for node in self.lists for item in items_of(self.scene.snapshot.object(node))]

    @cached_property
    def inside(self) -> set[int]:
        """The nodes that the user can get at from it, which leaves out graphs."""
        return self.scene.snapshot.below_in_python([self.node])

    @cached_property
    def has_graphs(self) -> bool:
        return not self.scene.snapshot.index.tensors_with_graphs.isdisjoint(self.inside)

    @cached_property
    def visible_bytes(self) -> int:
        """A slice shows less than the block that it keeps."""
        snapshot = self.scene.snapshot
        on_the_gpu = self.inside & snapshot.index.tensors & snapshot.graph.block_of.keys()
        return sum(tensors.reader().visible_bytes(snapshot.object(node)) for node in on_the_gpu)

    @cached_property
    def names(self) -> set[str]:
        """The nearest words by which the code gets at it."""
        return next(iter(names_upwards(self.scene, self.node)), set())

    @cached_property
    def mentions(self) -> list[Site]:
        return self.scene.stack.flow.mentions_of(self.names)

    @cached_property
    def differentiations(self) -> list[Site]:
        """The statements that take a gradient through it, and so need its graphs."""
        if not self.scene.trains or not self.has_graphs:
            return []
        flow = self.scene.stack.flow
        return flow.differentiations(self.mentions, self.scene.step.library_trains)

    @cached_property
    def rounds_in_all(self) -> float:
        """Those of the running loops that fill it, from the innermost to one that makes it anew."""
        stack, places = self.scene.stack, self.scene.step.outer_places
        loops = [loop for place in places for loop in place.loops]
        # A hook fills it in every loop, although none of them mentions it.
        filling = [loop for loop in loops if self.names & stack.flow.words_behind(loop)] or loops
        total = 1.0
        for place in reversed(places):
            for loop in (loop for loop in reversed(place.loops) if loop in filling):
                if self._is_made_in(loop):
                    return total
                total *= rounds.of_a_loop(stack.value_of, place.source, loop)
            if place.function and self._is_made_in(place.function):
                break
        return total if total > 1 else self.scene.longest_loader

    @cached_property
    def emptying(self) -> Fix:
        """The steps that free what the failed run has put in, unless the cell starts afresh."""
        root = self.root
        if not root.is_nameable or root.label in self.scene.stack.on_a_rerun.replaced:
            return NO_STEPS
        codes = [self.scene.search.attribution.paths_to(node)[-1].code for node in self.lists]
        if codes and all(codes) and self._would_be_filled_again():
            return Fix((), tuple(f"{code}.clear()" for code in codes))
        return Fix((Command("detach" if self.has_graphs else "offload", (self.path.text,)),))

    def _would_be_filled_again(self) -> bool:
        """Training goes on from where it was, and an iterator does not start again."""
        scene = self.scene
        lists = [scene.snapshot.object(node) for node in self.lists]
        if scene.trains or math.isinf(self.rounds_in_all):
            return False
        if not all(type(each) in (list, dict) for each in lists):
            return False
        is_all_new = scene.under(lists) - scene.model_blocks.keys() <= scene.new
        return is_all_new and all(id(item) in scene.graph.parents for item in self.items)

    def _is_made_in(self, scope: ast.AST) -> bool:
        for node in ast.walk(scope):
            if isinstance(node, ast.Assign) and self.names.isdisjoint(words_in(node.value)):
                targets = {identifier(target) for target in unpacked(node.targets[0])}
                if targets & self.names:
                    return True
        return False


def names_upwards(scene: Scene, node: int) -> list[set[str]]:
    """The code's words for a node, and then for each object above it that has any."""
    graph, levels = scene.graph, []
    for _ in range(_MOST_LEVELS):
        parents = set(graph.parents[node])
        names = {graph.roots[parent].label for parent in parents & graph.roots.keys()}
        scopes = [call.locals for call in scene.stack.calls]
        for owner in map(scene.snapshot.object, parents - graph.roots.keys()):
            scopes.append(owner if is_a(owner, dict) else own_attributes(owner))
        for scope in scopes:
            entries = dict.items(scope) if is_a(scope, dict) else scope.items()
            names.update(key for key, value in entries if id(value) == node and type(key) is str)
        if mentioned := names & scene.stack.flow.words:
            levels.append(mentioned)
        node = scene.search.attribution.parent.get(node, 0)
        if node not in graph.parents or node in graph.roots:
            break
    return levels


def name_of(scene: Scene, node: int) -> str:
    """In the user's own words, which leave out a library's private attributes."""
    paths = scene.search.attribution.paths_to(node)
    is_in_a_queue = paths[-1].attribute == "queue" and len(paths) > 1
    text = paths[-2 if is_in_a_queue else -1].text
    if text.startswith("last traceback") or "hook" in text:
        text = text.rpartition(" → ")[2]
    name, _, function = text.partition(" in ")
    function, _, rest = function.partition("()")
    name = f"{name}{rest}".partition("._")[0].partition(" … ")[0]
    return f"`{name}` in `{function}()`" if function else f"`{name}`"
