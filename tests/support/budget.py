"""CPU memory with a budget. The spiller runs on it as on a GPU, but on values that are real."""

import contextlib
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from jupyter_gpumem.spilling.ledger import SMALLEST
from jupyter_gpumem.spilling.memory import Shortage
from jupyter_gpumem.spilling.spiller import Spiller

ON_THE_GPU, IN_THE_NET, IN_RAM = "gpu", "net", "ram"


class Budget(TorchDispatchMode):
    """It is the spiller's machine, its one GPU, and the allocator below it.

    An operation whose results do not fit fails only after it has run, so it has drawn its random
    numbers and made its writes. That is the worst that a real one can do.
    """

    def __init__(self, room, net):
        super().__init__()
        self.room = room
        self.net_size = self._usual_net = net
        self.failed = []
        self.highest = 0
        self._places = weakref.WeakKeyDictionary()
        self._staying = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        given = storages_in((args, kwargs))
        result = operator(*args, **(kwargs or {}))
        for storage in storages_in(result) - given:
            if storage.nbytes() >= SMALLEST and storage not in self._places:
                self._place(storage, operator)
        return result

    def _place(self, storage, operator):
        if self.has_room(storage.nbytes()):
            self._places[storage] = ON_THE_GPU
            self.highest = max(self.highest, self._bytes(ON_THE_GPU))
        elif self._bytes(IN_THE_NET) + storage.nbytes() <= self.net_size:
            self._places[storage] = IN_THE_NET
        else:
            self.failed.append(operator)
            raise torch.OutOfMemoryError(storage.nbytes())

    def _bytes(self, place):
        return sum(storage.nbytes() for storage, at in list(self._places.items()) if at == place)

    def _move(self, storage, place):
        assert storage not in self._staying
        before = storage.data_ptr()
        storage.resize_(storage.nbytes())
        assert storage.data_ptr() != before
        self._places[storage] = place

    def in_use(self):
        return sum(storage.nbytes() for storage in list(self._places))

    def is_out(self, storage):
        return self._places[storage] != ON_THE_GPU

    def has_room(self, size):
        return self._bytes(ON_THE_GPU) + size <= self.room

    def move_out(self, storage):
        self._move(storage, IN_RAM)

    def move_in(self, storage):
        assert self.has_room(storage.nbytes())
        self._move(storage, ON_THE_GPU)

    def replace_the_net(self, size):
        for storage, place in list(self._places.items()):
            if place == IN_THE_NET:
                self._places[storage] = IN_RAM
        self.net_size = max(size, self._usual_net)

    def memory_of(self, storage):
        return self if storage in self._places else None

    def must_stay(self, storage):
        return storage in self._staying

    def keep_in_place(self, storage):
        self._staying.add(storage)

    def generators(self):
        return [torch.default_generator]

    def shortage_behind(self, error):
        if isinstance(error, torch.OutOfMemoryError):
            return Shortage(self, error.args[0])
        return None

    def may_move_now(self):
        return True

    def is_on_a_side_stream(self):
        return False

    def driver_is_short(self):
        return False

    def require_to_be_alone(self):
        """The tests have one thread."""

    def empty_cache(self):
        """It has no cache."""

    moving = measuring_nothing = staticmethod(contextlib.nullcontext)


def storages_in(values):
    tensors = [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return {tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided}


@contextlib.contextmanager
def spilling(room, net=0):
    budget = Budget(room, net)
    spiller = Spiller(budget, lambda: None)
    with budget, spiller:
        yield budget, spiller
