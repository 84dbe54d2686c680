"""What a walk has seen.

Objects are known by `id`. `objects` keeps each one alive meanwhile, and is the only reference
that the walk has to it, which is what lets reference counts be checked afterwards.
"""

from collections import Counter
from typing import Any

from ..probes import tensors
from .kinds import Kinds
from .roots import Root

NOBODY = 0  # the parent of an object that was found lying in the heap


class Notes:
    def __init__(self, fences: set[int]) -> None:
        self.kinds = Kinds(tensors.reader())
        self.objects: dict[int, Any] = {}
        self.roots: dict[int, Root] = {}
        self.parent: dict[int, int] = {}  # the first Python reference to each object
        self.more_parents: dict[int, list[int]] = {}
        self.owners: dict[int, list[int]] = {}  # references from PyTorch's C++ side
        self.block_of: dict[int, int] = {}  # of each tensor and storage
        self.storage_at: dict[int, int] = {}
        self.tensors: set[int] = set()
        self.movable: set[int] = set()  # ordinary tensors, which can be given a new storage
        self.plain_tensors: set[int] = set()  # of no subclass, not even Parameter
        self.base_of: dict[int, int] = {}
        self.gradients: set[int] = set()
        self.lots: dict[int, int] = {}  # for a tensor that stands for a lot, how many are in it
        self.autograd_nodes: set[int] = set()  # those that have been looked into
        self.uncounted: set[int] = set()  # frames, whose reference counts are not checked
        self.skimmed: Counter[int] = Counter()  # references to each class from plain data
        self.has_swept = False
        ours = (self, vars(self), self.objects, self.roots, self.kinds.learnt)
        self.fences = fences | set(map(id, ours))  # what a walk does not enter

    def clear(self) -> None:
        self.objects.clear()
        self.roots.clear()
        self.kinds.learnt.clear()
