"""What an operation's schema tells about running it with spilled tensors."""

from dataclasses import dataclass
from typing import Any

import torch

# These read a tensor's shape or attach a storage, and touch no element.
_IGNORE_THE_DATA = {"_unsafe_view", "_reshape_alias", "is_same_size", "set_", "lift_fresh"}
# Each of these passes over many tensors once, so bringing them back first would save nothing.
_OVER_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")
# Batch norm and cuDNN's recurrent layers write to these, although their schemas do not say so.
_WRITTEN_UNDECLARED = {"running_mean", "dropout_state"}
_PYTORCHS_OWN = ("aten", "prim", "prims", "profiler", "inductor")


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    """The traits of one operator. It stands for the operator as a key, since it hashes faster."""

    operator: Any
    ignores_the_data: bool = False
    can_run_twice: bool = False  # A run that has failed half way has changed nothing.
    writes_its_first_argument: bool = False
    is_random: bool = False
    is_over_lists: bool = False
    is_pointwise: bool = False
    may_keep_addresses: bool = False


_described: dict[int, Operation] = {}  # The key is the operator's `id`.


def describe(operator: Any) -> Operation:
    if id(operator) not in _described:
        _described[id(operator)] = _read_the_schema(operator)
    return _described[id(operator)]


def _read_the_schema(operator: Any) -> Operation:
    if not isinstance(operator, torch._ops.OpOverload):
        # An operator such as `torch.cond` runs code of its own, which we do not see.
        return Operation(operator)
    name = operator.overloadpacket.__name__
    if operator.namespace not in _PYTORCHS_OWN or name == "record_stream":
        return Operation(operator, may_keep_addresses=True)
    return Operation(
        operator,
        ignores_the_data=name in _IGNORE_THE_DATA or _only_makes_a_view(operator),
        can_run_twice=operator.namespace == "aten" and not _may_write(operator, name),
        writes_its_first_argument=name.endswith("_"),
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_over_lists=name.startswith(_OVER_LISTS),
        is_pointwise=torch.Tag.pointwise in operator.tags,
    )


def _only_makes_a_view(operator: Any) -> bool:
    """Under `inference_mode`, `reshape` and `to` arrive whole and may copy, unlike real views."""
    if not operator.is_view:
        return False
    if not torch._C._dispatch_has_kernel(operator.name()):
        return False
    return not operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def _may_write(operator: Any, name: str) -> bool:
    if operator._schema.is_mutable:
        return True
    if "batch_norm" in name and name.endswith("backward"):
        return False
    return any(argument.name in _WRITTEN_UNDECLARED for argument in operator._schema.arguments)
