"""What a failed cell's traceback shows that the program was doing."""

from typing import Any, NamedTuple

from ..probes import frames, tensors
from ..probes.objects import is_a


class Scene(NamedTuple):
    loading: bool
    in_optimizer: bool
    in_backward: bool
    in_model: bool
    eval_with_graph: bool
    half_precision: bool


def read(error: BaseException) -> Scene:
    reader = tensors.reader()
    functions: list[str] = []
    values: list[Any] = []
    models: list[Any] = []
    in_optimizer = in_loader = False
    entry = error.__traceback__
    while entry:
        variables = frames.local_variables(entry.tb_frame)
        functions.append(entry.tb_frame.f_code.co_name)
        for value in variables.values():
            values += value[:8] if type(value) is tuple else [value]
        in_loader |= frames.loads_weights(entry.tb_frame)
        owner = variables.get("self")
        in_optimizer |= is_a(owner, reader.optimizer_type)
        if is_a(owner, reader.module_type):
            models.append(owner)
        entry = entry.tb_next
    with tensors.undisturbed():
        found = [value for value in values if is_a(value, reader.tensor_type)]
        has_graph = any(reader.grad_fn(tensor) is not None for tensor in found)
        half = any("float16" in reader.summary(tensor) for tensor in found)
    in_model = bool(models) and "_call_impl" in functions
    in_eval = in_model and object.__getattribute__(models[0], "__dict__").get("training") is False
    constructing = bool(models) and "__init__" in functions and not in_model
    return Scene(
        loading=constructing or in_loader,
        in_optimizer=in_optimizer and not in_model and "backward" not in functions,
        in_backward="backward" in functions,
        in_model=in_model,
        eval_with_graph=in_eval and has_graph,
        half_precision=half,
    )
