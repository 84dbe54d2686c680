"""Call a failed model again on parts of its own input, to find how many samples fit."""

import contextlib
import copy
import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..interpreter.objects import is_a
from ..move import placing
from ..recipes.fitting import NothingFits, fit_batch
from .oom.findings import Batch

_PLAIN = (bool, int, float, str, torch.dtype, torch.device, type(None))


@dataclass
class _Waiting:
    """An argument, in CPU RAM."""

    tensor: torch.Tensor
    device: torch.device
    requires_grad: bool


class Replay:
    """It keeps the model's arguments in CPU RAM, so that the traceback can go."""

    def __init__(self, model: Any, arguments: Any, batch: Batch, device: int) -> None:
        self._model, self._batch = model, batch
        self._device = torch.device("cuda", device)
        positional, keywords = arguments
        named = {}
        for key, value in keywords.items():
            # An option such as a cache of attention keys is left out. The model makes its own.
            with contextlib.suppress(TypeError):
                named[key] = _mapped(value, _to_ram)
        self._arguments = _mapped(positional, _to_ram), named

    @classmethod
    def of(cls, model: Any, arguments: Any, batch: Batch, device: int) -> "Replay | None":
        """New shapes would recompile a compiled model, and a distributed one waits for others."""
        if any(map(_is_compiled_or_distributed, model.modules())):
            return None
        try:
            return cls(model, arguments, batch, device)
        except (TypeError, RuntimeError):
            return None

    def largest(self, namespace: dict[str, Any]) -> int | None:
        """None if the model's own code refuses a part of its batch, or RAM is short."""
        try:
            with self._on_the_gpu(), _unchanged(namespace), _silent():
                return fit_batch(
                    self._step, self._batch.length, headroom=0, progress=False
                ).batch_size
        except NothingFits:
            return 0
        except Exception:
            return None

    def _step(self, count: int) -> None:
        batch = self._batch
        to_come = batch.missing_state + batch.held_elsewhere * count // batch.length
        stand_in = torch.empty(to_come, dtype=torch.uint8, device=self._device)
        positional, keywords = (self._part(each, count) for each in self._arguments)
        dtype = getattr(torch, batch.autocast or "float16")
        with torch.set_grad_enabled(batch.grad_enabled):
            with torch.autocast("cuda", dtype, enabled=batch.autocast is not None):
                outputs = [self._model(*positional, **keywords) for _ in range(batch.calls_left)]
            if batch.trains and (losses := _losses(outputs)):
                torch.autograd.backward(losses)
        del stand_in

    def _part(self, arguments: Any, count: int) -> Any:
        """A detection model takes a list, with an item for each sample."""
        length = self._batch.length
        values = arguments.values() if isinstance(arguments, dict) else arguments
        lists = [each for each in values if type(each) is list and len(each) == length]

        def cut(value: Any) -> Any:
            if type(value) is not _Waiting:
                return value
            tensor = value.tensor
            if length in tensor.shape[:2] and not lists:
                tensor = tensor.narrow(tensor.shape.index(length), 0, count)
            return tensor.to(value.device, copy=True).requires_grad_(value.requires_grad)

        shortened = {id(each): each[:count] for each in lists}
        if isinstance(arguments, dict):
            return {key: _mapped(shortened.get(id(v), v), cut) for key, v in arguments.items()}
        return [_mapped(shortened.get(id(value), value), cut) for value in arguments]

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
    if isinstance(value, Mapping):
        return {key: _mapped(item, function) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, function) for item in value)
    return function(value)


def _to_ram(value: Any) -> Any:
    """Any other object cannot be cut, and the call would change it."""
    if isinstance(value, torch.Tensor):
        return _Waiting(value.detach().cpu(), value.device, value.requires_grad)
    if isinstance(value, _PLAIN):
        return value
    raise TypeError(f"A {type(value).__name__} cannot be cut into parts.")


def _losses(outputs: Any) -> list[torch.Tensor]:
    """Where the model gives no loss, a square stands in for the memory that one takes."""
    found: list[Any] = []
    _mapped(outputs, found.append)
    found = [each for each in found if isinstance(each, torch.Tensor) and each.requires_grad]
    scalars = [tensor for tensor in found if tensor.numel() == 1]
    return scalars or [tensor.float().square().mean() for tensor in found]


@contextlib.contextmanager
def _silent() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def _unchanged(namespace: dict[str, Any]) -> Iterator[None]:
    """A hook, or the model's own code, may count its calls or collect its outputs in a variable."""
    variables = dict(namespace)
    dicts = [value for value in variables.values() if is_a(value, dict)]
    values = [*variables.values(), *(value for each in dicts for value in dict.values(each))]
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
    """A module's globals are none."""
    if type(value).__module__ not in ("builtins", "collections") or not is_a(value, list, dict):
        return False
    return is_a(value, list) or "__name__" not in value
