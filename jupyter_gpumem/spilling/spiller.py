"""Run each operation, and move storages so that it has room."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..units import MIB
from .batches import BatchEstimate
from .ledger import Entry, Ledger
from .memory import Machine, Memory, Shortage
from .operations import Operation, describe
from .shelf import Shelf

# Room is made ahead for a result of this size. The net catches a smaller one at little cost.
_WORTH_PREDICTING = MIB


class Spiller(TorchDispatchMode):
    """It sees every operation of its thread, below autograd and autocast."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise `torch.compile` would run eagerly, and say nothing."""
        return True

    def __init__(self, machine: Machine, on_first_move: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ledger = Ledger(machine.memory_of, machine.must_stay)
        self.batches = BatchEstimate(self.ledger)
        self.shelf = Shelf(self.ledger, machine, on_first_move, self.batches.note_shortage)
        self.is_off = False
        self._machine = machine
        self._result_sizes: dict[tuple[object, ...], int] = {}
        self._loaded: set[Operation] = set()  # These have run since the GPU filled.

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        operation = describe(operator)
        if operation.ignores_the_data or self.is_off:
            return operator(*args, **kwargs)

        ledger = self.ledger
        ledger.now += 1
        inputs = ledger.entries_of(args)
        if kwargs:
            inputs += ledger.entries_of(kwargs.values())
        if inputs:
            self._prepare(operation, inputs, args)
        if operation.can_run_twice:
            result = self._run_until_it_fits(operation, args, kwargs)
        else:
            result = operator(*args, **kwargs)
        outputs = ledger.entries_of((result,))
        if outputs:
            self.batches.note_results(inputs, outputs, result)
            self._receive(operation, inputs, outputs)
        return result

    def _prepare(self, operation: Operation, inputs: list[Entry], args: Any) -> None:
        self.ledger.note_use(inputs, operation)
        memory = inputs[0].memory
        if operation.may_keep_addresses or memory.is_on_a_side_stream():
            self._keep_in_place(inputs)
        if not operation.can_run_twice:
            self._make_sure_of_room(operation, memory, args)
        if not self.shelf.has_moved and not self.ledger.has_met_spilled:
            return
        if operation.is_over_lists:
            self.shelf.use_in_place(inputs)
            return
        self.shelf.bring_back(inputs)
        expected = self._result_sizes.get(_signature(operation, inputs), 0)
        if _WORTH_PREDICTING <= expected <= memory.room // 2:
            self.shelf.make_room(memory, expected)

    def _make_sure_of_room(self, operation: Operation, memory: Memory, args: Any) -> None:
        """An operation that writes gets one try, so what it may ask for is set aside first."""
        if self.shelf.has_moved and operation not in self._loaded:
            # The driver loads each kernel at its first use, into memory of its own.
            self._loaded.add(operation)
            self.shelf.make_room_for_the_driver(memory)
        if operation.writes_its_first_argument:
            if operation.is_over_lists or operation.is_pointwise:
                return
            args = args[1:]
        # That allows for a result, and for a contiguous or sorted copy of the inputs.
        wanted = 2 * sum(_bytes_on_a_gpu(args))
        if wanted <= memory.net_size // 2:
            return
        if wanted > memory.room or not self.shelf.make_room(memory, wanted):
            self.shelf.widen_the_net(memory, wanted)

    def _run_until_it_fits(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        states = []
        if operation.is_random:
            states = self._generator_states([*args, *kwargs.values()])
        failures = 0
        while True:
            try:
                return operation.operator(*args, **kwargs)
            except RuntimeError as error:
                shortage = self._machine.shortage_behind(error)
                if shortage is None:
                    raise
                for generator, state in states:
                    generator.set_state(state)
                if not self._relieve(shortage, failures):
                    raise
            failures += 1

    def _relieve(self, shortage: Shortage, earlier_failures: int) -> bool:
        """Take the mildest step that is left. Return False if there is none."""
        memory, size = shortage
        if size is None:
            has_evicted = self.shelf.evict(memory, memory.room // 8)
            memory.empty_cache()
            return has_evicted
        if size <= memory.room:
            # An operation may need several blocks, so each failure moves twice as much as the last.
            if self.shelf.evict(memory, size << earlier_failures):
                self.shelf.make_room(memory, size)
                return True
            # The operation can read its inputs in CPU RAM, and have the GPU for its results.
            if self.shelf.evict(memory, memory.room, even_in_use=True):
                return True
        if memory.is_on_a_side_stream():
            return False  # The net serves only the default stream.
        self.shelf.widen_the_net(memory, memory.net_size + size)
        return True

    def _receive(self, operation: Operation, inputs: list[Entry], outputs: list[Entry]) -> None:
        if operation.may_keep_addresses or outputs[0].memory.is_on_a_side_stream():
            self._keep_in_place(outputs)
        largest = 0
        caught = []
        for entry in outputs:
            if entry.last_operation is None:
                entry.last_use = self.ledger.now
                entry.last_operation = operation
                largest = max(largest, entry.size)
                if entry.is_out:
                    caught.append(entry)
        if largest and inputs and self.shelf.has_moved:
            # The least that was ever seen is safe. A larger guess would evict for nothing.
            signature = _signature(operation, inputs)
            self._result_sizes[signature] = min(largest, self._result_sizes.get(signature, largest))
        if caught:
            self.shelf.take_from_the_net(caught)

    def _keep_in_place(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._machine.keep_in_place(entry.storage())

    def _generator_states(self, arguments: list[Any]) -> list[tuple[Any, Any]]:
        """An operation that fails may already have drawn its random numbers."""
        given = [value for value in arguments if isinstance(value, torch.Generator)]
        generators = given or self._machine.generators()
        return [(generator, generator.get_state()) for generator in generators]


def _signature(operation: Operation, inputs: list[Entry]) -> tuple[object, ...]:
    return operation, *[entry.size for entry in inputs]


def _bytes_on_a_gpu(values: Any) -> Iterator[int]:
    for value in values:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            yield value.numel() * value.element_size()
        elif isinstance(value, list | tuple):
            yield from _bytes_on_a_gpu(value)
