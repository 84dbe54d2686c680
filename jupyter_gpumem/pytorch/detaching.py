"""Take autograd graphs off tensors in place, so that every alias and container follows.

Call these functions inside `tensors.undisturbed()`.
"""

from typing import Any, NamedTuple

from . import runtime, tensors


class Detachment(NamedTuple):
    """A tensor that is to lose its graph and, if it is a view, its base."""

    tensor: Any
    gradient_of: Any = None  # If it is a gradient, this is the tensor that it belongs to.


def can_detach(detachment: Detachment) -> bool:
    reader = tensors.reader()
    tensor, owner = detachment
    if reader.base(tensor) is None:
        return True
    # PyTorch would not take back a gradient that no longer matches its tensor.
    if owner is not None and not (reader.is_ordinary(owner) and _are_alike(tensor, owner)):
        return False
    # The hook of `retain_grad()` refers to the TensorImpl that would be swapped out.
    return reader.is_ordinary(tensor) and not reader.retains_grad(tensor)


def _are_alike(first: Any, second: Any) -> bool:
    return (first.dtype, first.shape, first.device) == (second.dtype, second.shape, second.device)


def detach_all(detachments: list[Detachment]) -> list[Detachment]:
    """Detach the tensors, and return the views that had to stay because C++ code uses them."""
    reader = tensors.reader()
    views = []
    for detachment in detachments:
        if reader.base(detachment.tensor) is not None:
            views.append(detachment)
        elif reader.grad_fn(detachment.tensor) is not None:
            reader.tensor_type.detach_(detachment.tensor)
    # A view can be detached only after every graph that has saved it is gone. Those graphs are
    # newer than the view, so the newest views go first.
    views.sort(key=_age)
    while views:
        waiting = [view for view in views if not _detach_view(view)]
        if len(waiting) == len(views):
            break
        views = waiting
    return views


def _age(view: Detachment) -> int:
    """A view without a graph counts as the oldest."""
    node = tensors.reader().grad_fn(view.tensor)
    if node is None:
        return 1
    return -int(node._sequence_nr())


def _detach_view(view: Detachment) -> bool:
    if view.gradient_of is None:
        return _swap_for_detached(view.tensor)
    view.gradient_of.grad = None  # The swap needs the view to have no owner in C++.
    try:
        return _swap_for_detached(view.tensor)
    finally:
        view.gradient_of.grad = view.tensor


def _swap_for_detached(view: Any) -> bool:
    """`detach_()` refuses a view, so its Python object gets the TensorImpl of a detached twin."""
    reader = tensors.reader()
    if reader.tensor_users(view):
        return False
    is_leaf = (
        view.requires_grad
        and reader.grad_fn(view) is None
        and not reader.requires_grad(reader.base(view))
    )
    twin = view.detach()
    if is_leaf:
        twin.requires_grad_()
        twin.grad = reader.grad(view)
    try:
        runtime.loaded()._C._swap_tensor_impl(view, twin)
    except RuntimeError:
        return False
    if is_leaf:
        # The hooks stay with the Python object. Setting them attaches them to the new TensorImpl.
        for name, hooks in tensors.hooks_of(view).items():
            setattr(view, name, hooks)
    return True
