"""The record that a walk keeps: every object met, and who refers to it."""

from dataclasses import dataclass, field
from typing import Any

from .roots import Root

NO_PARENT = 0  # for an object that was not reached through a Python reference


@dataclass
class HeapIndex:
    """`objects` keeps each one alive meanwhile, so that no `id` is reused. It is our only reference
    to them, which lets their reference counts be checked afterwards."""

    fences: set[int] = field(default_factory=set)  # the nodes that a walk does not enter
    objects: dict[int, Any] = field(default_factory=dict)
    roots: dict[int, Root] = field(default_factory=dict)
    # Most objects have one parent, and a list for each would double the memory of a walk.
    first_parent: dict[int, int] = field(default_factory=dict)
    more_parents: dict[int, list[int]] = field(default_factory=dict)
    native_parents: dict[int, list[int]] = field(default_factory=dict)  # references from C++

    block_of: dict[int, int] = field(default_factory=dict)  # of tensors and storages on a GPU
    storage_of: dict[int, int] = field(default_factory=dict)  # of those same nodes
    tensors: set[int] = field(default_factory=set)
    special_tensors: set[int] = field(default_factory=set)  # sparse, quantised or subclassed
    tensors_with_graphs: set[int] = field(default_factory=set)
    base_of: dict[int, int] = field(default_factory=dict)  # of each view
    gradient_of: dict[int, int] = field(default_factory=dict)  # from a gradient to its tensor
    autograd_nodes: set[int] = field(default_factory=set)
    # Nodes with passing references that no walk finds. Printing a traceback leaves garbage that
    # refers to its frames, and little else does.
    uncounted: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.fences.update(id(part) for part in vars(self).values())

    def parents_of(self, node: int) -> list[int]:
        """One entry for each reference."""
        first = self.first_parent.get(node, NO_PARENT)
        parents = [] if first == NO_PARENT else [first]
        parents += self.more_parents.get(node, ())
        parents += self.native_parents.get(node, ())
        return parents
