"""What an error's traceback shows that the program was doing."""

import traceback
from typing import Any, NamedTuple

from ...interpreter.frame_locals import local_variables
from ...interpreter.objects import is_a, own_attributes
from ...pytorch import calls, tensors


class FailureContext(NamedTuple):
    """The step that failed."""

    loading: bool = False
    in_optimizer: bool = False
    in_backward: bool = False
    in_model: bool = False
    eval_with_graph: bool = False
    half_precision: bool = False


def read(error: BaseException) -> FailureContext:
    reader = tensors.reader()
    stack = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    functions = {frame.f_code.co_name for frame in stack}
    values: list[Any] = []
    owners = []
    for frame in stack:
        variables = local_variables(frame)
        owners.append(variables.get("self"))
        for value in variables.values():
            values += value[:8] if type(value) is tuple else [value]  # a module's `*args`
    models = [owner for owner in owners if is_a(owner, reader.module_type)]
    with tensors.undisturbed():
        found = [value for value in values if is_a(value, reader.tensor_type)]
        has_graph = any(reader.grad_fn(tensor) is not None for tensor in found)
        half_precision = any(reader.is_half_precision(tensor) for tensor in found)
    in_model = bool(models) and "_call_impl" in functions
    in_backward = "backward" in functions
    in_optimizer = any(is_a(owner, reader.optimizer_type) for owner in owners)
    in_eval = in_model and own_attributes(models[0]).get("training") is False
    constructing = bool(models) and "__init__" in functions and not in_model
    return FailureContext(
        loading=constructing or any(calls.loads_weights(frame) for frame in stack),
        in_optimizer=in_optimizer and not in_model and not in_backward,
        in_backward=in_backward,
        in_model=in_model,
        eval_with_graph=in_eval and has_graph,
        half_precision=half_precision,
    )
