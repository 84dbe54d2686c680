"""What the program was doing when it failed, and with which models."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any

from ...holders.snapshot import HeapSnapshot
from ...interpreter.objects import is_a, items_of, own_attributes, sequence_items
from ...interpreter.source import Loop, SourceLine
from ...pytorch import models, tensors
from ...pytorch.models import OptimizerUse
from ...pytorch.stacks import Phase
from ..code.flow import ASKS_FOR_GRADIENTS
from .stack import Call, Stack, local_values

_READS_A_FILE = ("load", "load_file")
_MOVES_WEIGHTS = ("_apply", "load_state_dict", "from_pretrained")
_TRAINING_LOOPS = ("training_step", "closure", "fit", "train", "train_step", "train_epoch")
_MOST_ITEMS = 24
_NO_CODE = compile("", "<frozen>", "exec")


class Step:
    """The step that failed. It refers to the user's objects, so it must not outlive the search."""

    def __init__(self, stack: Stack, snapshot: HeapSnapshot, device: int) -> None:
        self._stack = stack
        self._snapshot = snapshot
        self._device = device
        self._reader = tensors.reader()
        library_functions = set()
        for call in stack.calls:
            if not call.place:
                library_functions.add(call.name)
        self.phase = _phase(stack.calls, library_functions)
        # Loading either reads a checkpoint's tensors, or puts a model's weights on the GPU.
        is_loading = self.phase is Phase.LOADING
        reads_a_file = not library_functions.isdisjoint(_READS_A_FILE)
        moves_weights = not library_functions.isdisjoint(_MOVES_WEIGHTS)
        self.reads_a_checkpoint = is_loading and reads_a_file and not moves_weights
        self.loads_weights = is_loading and not self.reads_a_checkpoint

    @cached_property
    def model_call(self) -> Call | None:
        """The outermost call of a module that has weights. A loss function has none."""
        for call in self._stack.calls_of("_call_impl"):
            if models.weights([call.owner]):
                return call
        return None

    @cached_property
    def inner_calls(self) -> list[Call]:
        """The calls inside the model, whose variables last for only one step."""
        for number, call in enumerate(self._stack.calls):
            is_inside = call.name in ("_call_impl", "generate", "__init__")
            if is_inside and is_a(call.owner, self._reader.module_type):
                return self._stack.calls[number:]
        return []

    @cached_property
    def outer_calls(self) -> list[Call]:
        return self._stack.calls[: len(self._stack.calls) - len(self.inner_calls)]

    @cached_property
    def outer_places(self) -> list[SourceLine]:
        """The user's lines that were running, outside the model."""
        places = []
        for call in self.outer_calls:
            if call.place:
                places.append(call.place)
        return places

    @cached_property
    def outer_loops(self) -> list[Loop]:
        """The loops around those lines, with the outermost first."""
        loops = []
        for place in self.outer_places:
            loops += place.loops
        return loops

    @cached_property
    def inputs(self) -> list[Any]:
        if self.model_call is None:
            return []
        variables = self.model_call.locals
        return list(tensors_in([variables.get("args"), variables.get("kwargs")]))

    @property
    def input_shape(self) -> tuple[int, ...]:
        if not self.inputs:
            return ()
        return self._reader.shape(self.inputs[0])

    @cached_property
    def main_model(self) -> Any:
        """The model that is running, or else the largest in use."""
        if self.model_call:
            return self.model_call.owner
        return max(self.models, key=_bytes_of_weights, default=None)

    @cached_property
    def forward_hooks(self) -> list[CodeType]:
        """The code of the main model's forward hooks."""
        if self.main_model is None:
            return []
        codes: list[CodeType] = []
        for _, layer in models.layers(self.main_model):
            codes += map(_code_of, own_attributes(layer).get("_forward_hooks", {}).values())
        return codes

    @cached_property
    def values(self) -> list[Any]:
        """The variables of the running calls, and those that the rest of the cell reads."""
        values = local_values(self._stack.calls)
        cell = self._stack.cell
        if cell is None:
            return values
        body = cell.source.tree.body
        rest = self._stack.liveness(body[body.index(cell.statements[0]) :], cell.line)
        already_assigned = rest.replaced_before(cell.line)
        values += map(self._stack.namespace.get, sorted(rest.read | already_assigned))
        return values

    @cached_property
    def models(self) -> list[Any]:
        """The models in use, starting with the outermost one that is running."""
        module_type = self._reader.module_type
        return _distinct(value for value in self._objects_in_use() if is_a(value, module_type))

    @cached_property
    def weights(self) -> list[Any]:
        """The weights of a model that is running, or being moved, count even while on the CPU."""
        active = set(map(id, self._stack.owners()))
        if self.loads_weights:
            active.update(map(id, local_values(self._stack.calls)))
        weights = []
        for weight in models.weights(model for model in self.models if id(model) in active):
            if self._reader.card(weight) is None:
                weights.append(weight)
        for weight in models.weights(self.models):
            if self._reader.card(weight) == self._device:
                weights.append(weight)
        return weights

    @cached_property
    def optimizers(self) -> list[Any]:
        """The optimizers of the weights in use. Of two for the same weights, the first counts."""
        whole_heap = map(self._snapshot.object, self._snapshot.graph.children)
        return self._optimizers_among(self._objects_in_use()) or self._optimizers_among(whole_heap)

    @property
    def optimizer_state(self) -> list[Any]:
        state: list[Any] = []
        for optimizer in self.optimizers:
            state += models.state_tensors(optimizer)
        return state

    @cached_property
    def optimizer_use(self) -> OptimizerUse:
        if not self.optimizers:
            trainable = filter(self._reader.requires_grad, self.weights)
            return OptimizerUse("", models.total_bytes(trainable), 0, 0)
        total = models.optimizer_use(self.optimizers[0], self._device)
        for optimizer in self.optimizers[1:]:
            use = models.optimizer_use(optimizer, self._device)
            temporary = max(total.temporary, use.temporary)  # They step one after the other.
            total = OptimizerUse(
                total.name, total.trained + use.trained, total.state + use.state, temporary
            )
        return total

    @cached_property
    def library_trains(self) -> bool:
        """Whether a library's own code, around the model, goes on to take gradients."""
        for call in self.outer_calls:
            if call.place or call.package == "torch":
                continue
            asks_for_gradients = not ASKS_FOR_GRADIENTS.isdisjoint(call.position.code.co_names)
            if call.name in _TRAINING_LOOPS or asks_for_gradients:
                return True
        return False

    @cached_property
    def cell_asks_for_gradients(self) -> bool:
        stack = self._stack
        words: set[str] = set()
        if stack.cell:
            words = stack.flow.words_behind(stack.cell.source.tree)
        elif stack.running:
            words = stack.flow.words_behind(stack.running[0].node)
        return self.library_trains or not ASKS_FOR_GRADIENTS.isdisjoint(words)

    def _optimizers_among(self, values: Iterable[Any]) -> list[Any]:
        weights = set(map(id, self.weights))
        by_first_weight: dict[int, Any] = {}
        for value in values:
            if is_a(value, self._reader.optimizer_type):
                optimizer = models.unwrapped(value)
                trained = ids_of_trained_weights([optimizer])
                if not weights.isdisjoint(trained):
                    by_first_weight.setdefault(trained[0], optimizer)
        return list(by_first_weight.values())

    def _objects_in_use(self) -> list[Any]:
        """A trainer has its model and its optimizers as attributes, so those count too."""
        owners = self._stack.owners()
        objects = [*owners, *self.values]
        for owner in _distinct(owners):
            for value in list(own_attributes(owner).values()):
                objects.append(value)
                if type(value) is list:
                    objects += sequence_items(value)[:_MOST_ITEMS]
        return objects


def ids_of_trained_weights(optimizers: Iterable[Any]) -> list[int]:
    ids: list[int] = []
    for optimizer in optimizers:
        ids += map(id, models.optimized_weights(optimizer))
    return ids


def tensors_in(values: Iterable[Any], depth: int = 3) -> Iterator[Any]:
    """Yield the tensors among the values, and those in tuples of arguments or a batch's dict."""
    for value in values:
        if is_a(value, tensors.reader().tensor_type):
            yield value
        elif depth:
            inside = items_of(value) or items_of(own_attributes(value).get("data"))
            yield from tensors_in(islice(inside, _MOST_ITEMS), depth - 1)


def _phase(calls: list[Call], library_functions: set[str]) -> Phase:
    """Name the phase of the step as a whole, which is not always that of its last allocation.

    A backward pass may recompute a forward pass, and a forward pass may move offloaded weights.
    """
    if "_engine_run_backward" in library_functions:
        return Phase.BACKWARD
    if "_call_impl" in library_functions:
        return Phase.FORWARD
    if not library_functions.isdisjoint(_MOVES_WEIGHTS + _READS_A_FILE):
        return Phase.LOADING
    for call in reversed(calls):
        if call.name in ("closure", "training_step"):  # These run inside an optimizer's step.
            return Phase.OTHER
        if call.position.module.startswith("torch.optim."):
            return Phase.OPTIMIZER
        if call.name == "__init__" and call.position.module.startswith("torch.nn."):
            return Phase.LOADING
    return Phase.OTHER


def _bytes_of_weights(model: Any) -> int:
    return models.total_bytes(models.weights([model]))


def _code_of(hook: Any) -> CodeType:
    if type(hook) is MethodType:
        hook = hook.__func__
    if type(hook) is FunctionType:
        return hook.__code__
    return _NO_CODE


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())
