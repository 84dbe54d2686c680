"""What the program was doing when it failed, and with which models."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any, Literal

from ...holders.snapshot import HeapSnapshot
from ...interpreter.objects import is_a, items_of, own_attributes, sequence_items
from ...interpreter.source import Place
from ...pytorch import models, tensors
from ...pytorch.models import OptimizerUse
from ..code.flow import ASKS_FOR_GRADIENTS
from .stack import Call, Stack

Phase = Literal["checkpoint", "loading", "forward", "backward", "optimizer", "other"]

_READS_A_FILE = ("load", "load_file")
_MOVES_WEIGHTS = ("_apply", "load_state_dict", "from_pretrained")
_TRAINING_LOOPS = ("training_step", "closure", "fit", "train", "train_step", "train_epoch")
_MOST_ARGUMENTS = 24
_NO_CODE = compile("", "<frozen>", "exec")


class Step:
    """It refers to the user's objects, so it must not outlive the snapshot."""

    def __init__(self, stack: Stack, snapshot: HeapSnapshot, device: int) -> None:
        self._stack, self._snapshot, self._device = stack, snapshot, device
        self._reader = tensors.reader()
        self.phase = self._phase()

    def _phase(self) -> Phase:
        """The innermost sign counts, since a closure runs the model inside an optimizer's step."""
        names = {call.name for call in self._stack.calls if not call.place}
        if "_engine_run_backward" in names:
            return "backward"
        if "_call_impl" in names:
            return "forward"
        if not names.isdisjoint(_MOVES_WEIGHTS):
            return "loading"
        if not names.isdisjoint(_READS_A_FILE):
            return "checkpoint"
        for call in reversed(self._stack.calls):
            if call.name in ("closure", "training_step"):
                return "other"
            if call.position.module.startswith("torch.optim."):
                return "optimizer"
            if call.name == "__init__" and call.position.module.startswith("torch.nn."):
                return "loading"
        return "other"

    @cached_property
    def model_call(self) -> Call | None:
        """The outermost call of a module that has weights. A loss function has none."""
        calls = (call for call in self._stack.calls if call.name == "_call_impl")
        return next((call for call in calls if models.weights([call.owner])), None)

    @cached_property
    def inner_calls(self) -> list[Call]:
        """Those inside the model, whose variables last for only one step."""
        for number, call in enumerate(self._stack.calls):
            is_inside = call.name in ("_call_impl", "generate", "__init__")
            if is_inside and is_a(call.owner, self._reader.module_type):
                return self._stack.calls[number:]
        return []

    @cached_property
    def outer_calls(self) -> list[Call]:
        return self._stack.calls[: len(self._stack.calls) - len(self.inner_calls)]

    @cached_property
    def outer_places(self) -> list[Place]:
        """The user's lines that were running, outside the model."""
        return [call.place for call in self.outer_calls if call.place]

    @cached_property
    def inputs(self) -> list[Any]:
        variables = self.model_call.locals if self.model_call else {}
        return list(tensors_in([variables.get("args"), variables.get("kwargs")]))

    @cached_property
    def main_model(self) -> Any:
        """The one that is running, or else the largest in use."""
        if self.model_call:
            return self.model_call.owner
        return max(self.models, key=lambda m: models.total_bytes(models.weights([m])), default=None)

    @cached_property
    def forward_hooks(self) -> list[CodeType]:
        """The code of those on the main model."""
        layers = models.layers(self.main_model) if self.main_model is not None else ()
        registries = [own_attributes(layer).get("_forward_hooks", {}) for _, layer in layers]
        hooks = [hook for registry in registries for hook in registry.values()]
        functions = [hook.__func__ if type(hook) is MethodType else hook for hook in hooks]
        return [each.__code__ if type(each) is FunctionType else _NO_CODE for each in functions]

    @cached_property
    def values(self) -> list[Any]:
        """The variables of the running calls, and those that the rest of the cell reads."""
        stack, cell = self._stack, self._stack.cell
        found = [value for call in stack.calls for value in call.locals.values()]
        if cell:
            rest = cell.source.tree.body[cell.source.tree.body.index(cell.statements[0]) :]
            names = stack.liveness(rest, cell.line)
            assigned = {name for name, line in names.replaced.items() if line < cell.line}
            found += [stack.namespace.get(name) for name in sorted(names.read | assigned)]
        return found

    @cached_property
    def models(self) -> list[Any]:
        """From the outermost one that is running."""
        owners = [call.owner for call in self._stack.calls]
        found = [*owners, *self.values, *self._attributes_of(owners)]
        return _distinct(value for value in found if is_a(value, self._reader.module_type))

    @cached_property
    def weights(self) -> list[Any]:
        """Those of a model that is running, or being moved, count even while on the CPU."""
        owners = {id(call.owner) for call in self._stack.calls}
        if self.phase == "loading":
            owners.update(id(value) for call in self._stack.calls for value in call.locals.values())
        running = models.weights(model for model in self.models if id(model) in owners)
        found = [each for each in running if self._reader.card(each) is None]
        found += [w for w in models.weights(self.models) if self._reader.card(w) == self._device]
        return found

    @cached_property
    def optimizers(self) -> list[Any]:
        """Those of the weights in use. Of several for the same weights, the first found counts."""
        owners = [call.owner for call in self._stack.calls]
        at_hand = self._optimizers_among([*owners, *self.values, *self._attributes_of(owners)])
        on_the_heap = map(self._snapshot.object, self._snapshot.graph.children)
        return at_hand or self._optimizers_among(on_the_heap)

    def _optimizers_among(self, values: Iterable[Any]) -> list[Any]:
        weights = set(map(id, self.weights))
        by_first_weight: dict[int, Any] = {}
        for value in values:
            if is_a(value, self._reader.optimizer_type):
                optimizer = models.unwrapped(value)
                trained = [id(weight) for weight in trained_by(optimizer)]
                if not weights.isdisjoint(trained):
                    by_first_weight.setdefault(trained[0], optimizer)
        return list(by_first_weight.values())

    @cached_property
    def optimizer_use(self) -> OptimizerUse:
        uses = [models.optimizer_use(each, self._device) for each in self.optimizers]
        if not uses:
            trained = filter(self._reader.requires_grad, self.weights)
            return OptimizerUse("", models.total_bytes(trained), 0, 0)
        trained_bytes, state = sum(use.trained for use in uses), sum(use.state for use in uses)
        return OptimizerUse(uses[0].name, trained_bytes, state, max(u.temporary for u in uses))

    @cached_property
    def library_trains(self) -> bool:
        """Whether a library's own code, around the model, goes on to take gradients."""
        calls = [call for call in self.outer_calls if not call.place and call.package != "torch"]
        if any(call.name in _TRAINING_LOOPS for call in calls):
            return True
        return any(not ASKS_FOR_GRADIENTS.isdisjoint(c.position.code.co_names) for c in calls)

    @cached_property
    def cell_asks_for_gradients(self) -> bool:
        stack = self._stack
        outermost = [stack.cell.source.tree] if stack.cell else [n for _, n in stack.running[:1]]
        words = set().union(*map(stack.flow.words_behind, outermost))
        return self.library_trains or not ASKS_FOR_GRADIENTS.isdisjoint(words)

    def _attributes_of(self, owners: list[Any]) -> Iterator[Any]:
        """A trainer has its model and its optimizers there."""
        for owner in _distinct(owners):
            for value in list(own_attributes(owner).values()):
                yield value
                yield from sequence_items(value)[:_MOST_ARGUMENTS] if type(value) is list else ()


def trained_by(optimizer: Any) -> list[Any]:
    groups = sequence_items(own_attributes(optimizer).get("param_groups"))
    return [weight for group in groups for weight in group["params"]]


def tensors_in(values: Iterable[Any], depth: int = 3) -> Iterator[Any]:
    """With those in tuples of arguments, and in a batch's dict."""
    for value in values:
        if is_a(value, tensors.reader().tensor_type):
            yield value
        elif depth:
            inside = items_of(value) or items_of(own_attributes(value).get("data"))
            yield from tensors_in(islice(inside, _MOST_ARGUMENTS), depth - 1)


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({id(value): value for value in values}.values())
