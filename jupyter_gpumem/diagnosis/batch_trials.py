"""Call a failed model again on parts of its own input, to find how many samples fit."""

import contextlib
import copy
import io
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..interpreter.objects import is_a
from ..move import placing
from ..recipes.fitting import NothingFits, fit_batch
from .oom.findings import Batch

_PLAIN = (bool, int, float, str, torch.dtype, torch.device, type(None))


@dataclass
class _SavedTensor:
    """A tensor among the arguments, copied to CPU RAM."""

    tensor: torch.Tensor
    device: torch.device
    requires_grad: bool


class Replay:
    """The failed call. Its arguments are kept in CPU RAM, so that the traceback can go."""

    def __init__(self, model: Any, arguments: Any, batch: Batch, device: int) -> None:
        self._model = model
        self._batch = batch
        self._device = torch.device("cuda", device)
        positional, keywords = arguments
        self._keywords = {}
        for key, value in keywords.items():
            # An option such as a cache of attention keys is left out. The model makes its own.
            with contextlib.suppress(TypeError):
                self._keywords[key] = _mapped(value, _to_ram)
        self._positional = _mapped(positional, _to_ram)

    @classmethod
    def of(cls, model: Any, arguments: Any, batch: Batch, device: int) -> "Replay | None":
        """Return None if the call cannot be repeated."""
        # New shapes would recompile a compiled model, and a distributed one would wait for others.
        if any(map(_is_compiled_or_distributed, model.modules())):
            return None
        try:
            return cls(model, arguments, batch, device)
        except (TypeError, RuntimeError):
            return None

    def largest(self, namespace: dict[str, Any]) -> int | None:
        """Return None if the model's own code refuses a part of its batch, or RAM is short."""
        try:
            with self._on_the_gpu(), _unchanged(namespace), _silent():
                result = fit_batch(self._step, self._batch.length, headroom=0, progress=False)
                return result.batch_size
        except NothingFits:
            return 0
        except Exception:
            return None

    def _step(self, count: int) -> None:
        batch = self._batch
        # One tensor stands in for the memory that the real step needs outside this call.
        elsewhere = batch.missing_state + batch.held_elsewhere * count // batch.length
        stand_in = torch.empty(elsewhere, dtype=torch.uint8, device=self._device)
        positional = self._first_samples(self._positional, count)
        values = self._first_samples(self._keywords.values(), count)
        keywords = dict(zip(self._keywords, values, strict=True))
        dtype = getattr(torch, batch.autocast or "float16")
        with torch.set_grad_enabled(batch.grad_enabled):
            with torch.autocast("cuda", dtype, enabled=batch.autocast is not None):
                outputs = [self._model(*positional, **keywords) for _ in range(batch.calls_left)]
            if batch.trains:
                _backward(outputs)
        del stand_in

    def _first_samples(self, arguments: Collection[Any], count: int) -> list[Any]:
        """Put the arguments on their devices, cut down to the first `count` samples."""
        length = self._batch.length

        def is_a_list_of_samples(argument: Any) -> bool:  # A detection model takes such lists.
            return type(argument) is list and len(argument) == length

        has_such_lists = any(map(is_a_list_of_samples, arguments))

        def restore(value: Any) -> Any:
            if type(value) is not _SavedTensor:
                return value
            tensor = value.tensor
            if length in tensor.shape[:2] and not has_such_lists:
                tensor = tensor.narrow(tensor.shape.index(length), 0, count)
            return tensor.to(value.device, copy=True).requires_grad_(value.requires_grad)

        results = []
        for argument in arguments:
            if is_a_list_of_samples(argument):
                argument = argument[:count]
            results.append(_mapped(argument, restore))
        return results

    @contextlib.contextmanager
    def _on_the_gpu(self) -> Iterator[None]:
        """Lightning has moved the model to the CPU by the time that its error arrives."""
        has_left = all(weight.device.type == "cpu" for weight in self._model.parameters())
        try:
            if has_left:
                self._model.to(self._device)
            yield
        finally:
            if has_left:
                self._model.to("cpu")
                placing.give_back()


def _is_compiled_or_distributed(layer: Any) -> bool:
    is_compiled = "_orig_mod" in layer._modules or vars(layer).get("_compiled_call_impl")
    return bool(is_compiled) or isinstance(layer, torch.nn.parallel.DistributedDataParallel)


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply the function to all that is inside nested dicts, lists and tuples."""
    if isinstance(value, Mapping):
        return {key: _mapped(item, function) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, function) for item in value)
    return function(value)


def _to_ram(value: Any) -> Any:
    """Other objects are refused, because they cannot be cut and the call might change them."""
    if isinstance(value, torch.Tensor):
        return _SavedTensor(value.detach().cpu(), value.device, value.requires_grad)
    if isinstance(value, _PLAIN):
        return value
    raise TypeError(f"A {type(value).__name__} cannot be cut into parts.")


def _backward(outputs: Any) -> None:
    losses = _losses(outputs)
    if losses:
        torch.autograd.backward(losses)


def _losses(outputs: Any) -> list[torch.Tensor]:
    """Where the model gives no loss, a mean square stands in for the memory that one takes."""
    values: list[Any] = []
    _mapped(outputs, values.append)
    with_graphs = []
    scalars = []
    for value in values:
        if isinstance(value, torch.Tensor) and value.requires_grad:
            with_graphs.append(value)
            if value.numel() == 1:
                scalars.append(value)
    return scalars or [tensor.float().square().mean() for tensor in with_graphs]


@contextlib.contextmanager
def _silent() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def _unchanged(namespace: dict[str, Any]) -> Iterator[None]:
    """A hook, or the model's own code, may count its calls or collect its outputs in a variable."""
    variables = dict(namespace)
    values = list(variables.values())
    for value in variables.values():
        if is_a(value, dict):
            values += dict.values(value)
    saved = [(value, copy.copy(value)) for value in values if _is_a_plain_container(value)]
    try:
        yield
    finally:
        namespace.update(variables)
        for container, contents in saved:
            if is_a(container, list):
                container[:] = contents
            else:
                for key in container.keys() - contents.keys():
                    del container[key]
                container.update(contents)


def _is_a_plain_container(value: Any) -> bool:
    """A dict that has `__name__` is a module's globals, which do not count."""
    if type(value).__module__ not in ("builtins", "collections") or not is_a(value, list, dict):
        return False
    return is_a(value, list) or "__name__" not in value
