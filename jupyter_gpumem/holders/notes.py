"""What a walk has seen.

Objects are known by `id`. `objects` keeps each one alive meanwhile, and is the only reference
that the walk has to it, which is what lets reference counts be checked afterwards.
"""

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
        self.uncounted: set[int] = set()  # objects whose references were not all noted
        self.has_swept = False
        self.fences = fences | set(map(id, (self, vars(self), self.objects, self.roots)))

    def clear(self) -> None:
        self.objects.clear()
        self.roots.clear()
        self.kinds.forget()
