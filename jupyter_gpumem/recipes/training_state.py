"""Put back all that a training step changes: tensors, the objects that train, and generators."""

import contextlib
import copy
import gc
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from ..errors import GpumemError
from ..holders import reach
from ..holders.roots import RootProvider
from ..interpreter import interrupts
from ..interpreter.objects import MISSING, class_attribute, is_a, module_name, own_attributes
from ..pytorch.tensors import versions_of
from . import saved_tensors

_NOT_PUT_BACK = "The step changed a tensor that was too large to copy. It keeps its new values."


@contextlib.contextmanager
def put_back(step: object) -> Iterator[list[Any]]:
    """Gives the tensors that can get gradients, which have none inside the block.

    Raises GpumemError, with nothing changed, if there is no RAM for the copies.
    """
    undo = contextlib.ExitStack()
    try:
        yield _save(_objects_behind(step), undo)
    finally:
        with interrupts.deferred() as interrupted:
            undo.close()
        if interrupted.is_set():
            raise KeyboardInterrupt


def _objects_behind(step: object) -> list[Any]:
    """A walk passes over PyTorch's generators, since they refer to nothing."""
    objects = reach.objects_behind(RootProvider(), step)
    return objects + [value for value in gc.get_referents(*objects) if is_a(value, torch.Generator)]


def _save(objects: list[Any], undo: contextlib.ExitStack) -> list[Any]:
    """`undo` runs backwards: the trials' gradients go first, and the user's return last."""
    lazy = torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer
    if any(is_a(value, *lazy) for value in objects):
        raise GpumemError(
            "The model has lazy layers, which the trials would set up and train. Call the model "
            "once, and then fit_batch."
        )
    trainers = [value for value in objects if _keeps_training_state(value)]
    reached = [value for value in objects if is_a(value, torch.Tensor)]
    leaves = [tensor for tensor in reached if _can_train(tensor)]
    trained = [tensor for tensor in leaves if tensor.requires_grad]
    gradients = {id(leaf.grad) for leaf in leaves}
    for leaf in leaves:
        undo.callback(setattr, leaf, "grad", leaf.grad)
        undo.callback(setattr, leaf, "requires_grad", leaf.requires_grad)
    needed = {*map(id, trained), *map(id, _changed_by_training(trainers))}
    uncopied = saved_tensors.save([t for t in reached if id(t) not in gradients], needed, undo)
    undo.callback(_warn_if_changed, uncopied, versions_of(uncopied))
    for container in _containers_in([own_attributes(trainer) for trainer in trainers]):
        undo.callback(_refill, container, copy.copy(container))
    for set_state in _save_generators(objects):
        undo.callback(set_state)
    for leaf in leaves:
        leaf.grad = None
        undo.callback(setattr, leaf, "grad", None)
    return leaves


def _can_train(tensor: Any) -> bool:
    return tensor.is_leaf and (tensor.requires_grad or is_a(tensor, torch.nn.Parameter))


def _warn_if_changed(tensors: list[Any], versions: list[int]) -> None:
    if versions_of(tensors) != versions:
        print(_NOT_PUT_BACK, file=sys.stderr)


def _keeps_training_state(value: object) -> bool:
    """A model, an optimizer, a scheduler or a gradient scaler."""
    if is_a(value, torch.nn.parallel.DistributedDataParallel):
        return False  # Its attributes mirror its C++ side, which cannot be put back.
    if is_a(value, torch.nn.Module):
        return True
    methods = [class_attribute(type(value), name) for name in ("step", "load_state_dict")]
    return all(method is not MISSING for method in methods)


def _changed_by_training(trainers: list[Any]) -> list[Any]:
    """The buffers, and the optimizers' weights and state."""
    stores = []
    for trainer in trainers:
        names = ("_buffers",) if is_a(trainer, torch.nn.Module) else ("state", "param_groups")
        stores += [own_attributes(trainer).get(name) for name in names]
    contents = gc.get_referents(*_containers_in(stores))
    return [value for value in contents if is_a(value, torch.Tensor)]


def _containers_in(starts: list[Any]) -> list[Any]:
    """These dicts, lists and sets, and those that are nested in them."""
    found: dict[int, Any] = {}
    pending = list(starts)
    while pending:
        value = pending.pop()
        if id(value) not in found and _is_a_plain_container(value):
            found[id(value)] = value
            pending += value.values() if is_a(value, dict) else value
    return list(found.values())


def _is_a_plain_container(value: Any) -> bool:
    """A module's globals are no part of an object that refers to them."""
    is_standard = module_name(type(value)) in ("builtins", "collections")
    if not is_standard or not is_a(value, dict, list, set):
        return False
    return not (is_a(value, dict) and "__builtins__" in value)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if is_a(container, list):
        container.extend(contents)
    elif is_a(container, dict):
        for key, value in contents.items():
            container[key] = value
    else:
        container.update(contents)


def _save_generators(objects: list[Any]) -> list[Callable[[], object]]:
    undos: list[Callable[[], object]] = [partial(random.setstate, random.getstate())]
    of_torch = [torch.default_generator, *torch.cuda.default_generators]
    for value in (*of_torch, *objects):
        if is_a(value, torch.Generator):
            undos.append(partial(value.set_state, value.get_state()))
        elif type(value) is random.Random:
            undos.append(partial(value.setstate, value.getstate()))
    if numpys := sys.modules.get("numpy.random"):
        undos.append(partial(numpys.set_state, numpys.get_state(legacy=False)))
        for value in objects:
            if is_a(value, numpys.RandomState):
                undos.append(partial(value.set_state, value.get_state(legacy=False)))
            elif is_a(value, numpys.Generator):
                bits = value.bit_generator
                undos.append(partial(setattr, bits, "state", bits.state))
    return undos
