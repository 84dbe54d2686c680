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
from . import messages, saved_tensors


@contextlib.contextmanager
def put_back(step: object) -> Iterator[list[Any]]:
    """Save what `step` can reach, and restore it when the block ends.

    This yields the tensors that can get gradients. They start the block with none. If there is no
    RAM for the copies, it raises GpumemError and changes nothing.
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
    objects = reach.objects_behind(RootProvider(), step)
    # The walk skips PyTorch's random generators, because they refer to nothing.
    return objects + _instances(gc.get_referents(*objects), torch.Generator)


def _instances(values: list[Any], *classes: type) -> list[Any]:
    return [value for value in values if is_a(value, *classes)]


def _save(objects: list[Any], undo: contextlib.ExitStack) -> list[Any]:
    """`undo` runs backwards. It drops the trials' gradients first, and restores the user's last."""
    if _instances(objects, torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer):
        raise GpumemError(messages.LAZY_LAYERS)
    trainers = list(filter(_keeps_training_state, objects))
    reached = _instances(objects, torch.Tensor)
    leaves = list(filter(_can_train, reached))

    needed = set(map(id, _changed_by_training(trainers)))
    gradients = set()
    for leaf in leaves:
        gradients.add(id(leaf.grad))
        if leaf.requires_grad:
            needed.add(id(leaf))
        undo.callback(setattr, leaf, "grad", leaf.grad)
        undo.callback(setattr, leaf, "requires_grad", leaf.requires_grad)

    # The user's gradients are set aside during the trials, so they need no copies.
    at_risk = [tensor for tensor in reached if id(tensor) not in gradients]
    uncopied = saved_tensors.save(at_risk, needed, undo)
    undo.callback(_warn_if_changed, uncopied, versions_of(uncopied))
    for container in _containers_in(list(map(own_attributes, trainers))):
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
        print(messages.NOT_PUT_BACK, file=sys.stderr)


def _keeps_training_state(value: object) -> bool:
    """Whether it is a model, an optimizer, a scheduler or a gradient scaler."""
    if is_a(value, torch.nn.parallel.DistributedDataParallel):
        return False  # Its attributes mirror its C++ side, which cannot be put back.
    if is_a(value, torch.nn.Module):
        return True
    can_step = class_attribute(type(value), "step") is not MISSING
    return can_step and class_attribute(type(value), "load_state_dict") is not MISSING


def _changed_by_training(trainers: list[Any]) -> list[Any]:
    """Return the models' buffers, and the optimizers' weights and state."""
    stores = []
    for trainer in trainers:
        attributes = own_attributes(trainer)
        if is_a(trainer, torch.nn.Module):
            stores.append(attributes.get("_buffers"))
        else:
            stores += [attributes.get("state"), attributes.get("param_groups")]
    return _instances(gc.get_referents(*_containers_in(stores)), torch.Tensor)


def _containers_in(starts: list[Any]) -> list[Any]:
    """Return the dicts, lists and sets among these values, and those that are nested in them."""
    found: dict[int, Any] = {}
    pending = list(starts)
    while pending:
        value = pending.pop()
        if id(value) in found or not _is_a_plain_container(value):
            continue
        found[id(value)] = value
        if is_a(value, dict):
            pending += value.values()
        else:
            pending += value
    return list(found.values())


def _is_a_plain_container(value: Any) -> bool:
    is_standard = module_name(type(value)) in ("builtins", "collections")
    if not is_standard or not is_a(value, dict, list, set):
        return False
    # A module's globals are no part of an object that refers to them.
    is_globals = is_a(value, dict) and "__builtins__" in value
    return not is_globals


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
    """Return a function for each random generator, which sets it back to its present state."""
    undos: list[Callable[[], object]] = [partial(random.setstate, random.getstate())]
    for value in (torch.default_generator, *torch.cuda.default_generators, *objects):
        if is_a(value, torch.Generator):
            undos.append(partial(value.set_state, value.get_state()))
        elif type(value) is random.Random:
            undos.append(partial(value.setstate, value.getstate()))
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random:
        undos.append(partial(numpy_random.set_state, numpy_random.get_state(legacy=False)))
        for value in objects:
            if is_a(value, numpy_random.RandomState):
                undos.append(partial(value.set_state, value.get_state(legacy=False)))
            elif is_a(value, numpy_random.Generator):
                bits = value.bit_generator
                undos.append(partial(setattr, bits, "state", bits.state))
    return undos
