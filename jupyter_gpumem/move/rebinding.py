"""Give tensors another storage in place, so that every alias follows.

Call `rebind` inside `tensors.undisturbed()`.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from ..pytorch import guards, runtime
from ..pytorch.layouts import Layout, layout_of


def rebind(
    tensors: Sequence[Any],
    storage: Any,
    layouts: Sequence[Layout] = (),
    guard: str | None = None,
    dtype: Any = None,
) -> None:
    """Point the tensors at the storage. Each keeps its layout and dtype unless others are given.

    With `guard`, any use of the storage's data raises an error with that message.
    """
    if not layouts:
        layouts = list(map(layout_of, tensors))
    twins = []
    for tensor, layout in zip(tensors, layouts, strict=True):
        twins.append(_twin(tensor, storage, layout, dtype or tensor.dtype))
    # The guard comes after the twins, because no tensor can be made on a guarded storage.
    if guard:
        guards.put_on(storage, guard)
    set_data = runtime.loaded()._C.TensorBase.data.__set__  # A subclass may override `data`.
    for tensor, twin in zip(tensors, twins, strict=True):
        with _in_the_mode_of(tensor):
            set_data(tensor, twin)


def _twin(tensor: Any, storage: Any, layout: Layout, dtype: Any) -> Any:
    """Make a tensor like this one on the other storage."""
    torch = runtime.loaded()
    offset = layout.start // layout.item_size
    strides = [stride // layout.item_size for stride in layout.strides]
    with _in_the_mode_of(tensor):
        twin = torch.empty(0, dtype=dtype, device=storage.device)
        twin.set_(storage, offset, layout.shape, strides)
        if tensor.is_conj():
            twin = twin.conj()
        if tensor.is_neg():
            twin = twin._neg_view()
    return twin


def _in_the_mode_of(tensor: Any) -> Any:
    """A tensor can take a twin's data only if both or neither were made in inference mode."""
    torch = runtime.loaded()
    if tensor.is_inference() == torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch.inference_mode(tensor.is_inference())
