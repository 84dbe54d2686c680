"""Change where tensors keep their data, in place, so that every alias and container follows."""

from typing import Any

from ..probes import autograd, pytorch, tensors

Group = tuple[Any, list[Any]]  # a card, and tensors that share one storage


def drop_graphs(pending: list[Any]) -> None:
    """A view cannot be detached while a graph has it saved, so go on while graphs keep dying."""
    with tensors.undisturbed():
        while pending:
            left = [tensor for tensor in pending if not autograd.drop_graph(tensor)]
            if len(left) == len(pending):
                break
            pending[:] = left
    pending.clear()


def grouped(moving: list[Any], trimmed: set[int]) -> list[Group]:
    """Tensors that share a storage go together, except out of a `trimmed` block."""
    reader = tensors.reader()
    groups: dict[int, Group] = {}
    with tensors.undisturbed():
        for tensor in moving:
            if reader.base(tensor) is None:
                address = tensor.untyped_storage().data_ptr()
                key = id(tensor) if address in trimmed else address
                groups.setdefault(key, (tensor.device, []))[1].append(tensor)
    return list(groups.values())


def to_host(groups: list[Group], trimmed: set[int]) -> None:
    """From a `trimmed` block, copy only what the tensor shows."""
    with tensors.undisturbed():
        for _, members in groups:
            if members[0].untyped_storage().data_ptr() in trimmed:
                with _mode_of(members[0]):
                    members[0].data = members[0].detach().to("cpu")
            else:
                _move_together(members, "cpu")


def back_to_cards(groups: list[Group]) -> int:
    """Largest first, so that small blocks fill the gaps. Returns how many found no room."""
    stranded = 0
    with tensors.undisturbed():
        for device, members in sorted(groups, key=lambda g: -g[1][0].untyped_storage().nbytes()):
            try:
                if members[0].device != device:
                    _move_together(members, device)
            except pytorch.loaded().OutOfMemoryError:
                stranded += len(members)
    return stranded


def _move_together(members: list[Any], device: Any) -> None:
    """Copy their storage once, so that tensors that shared it still do."""
    torch = pytorch.loaded()
    old = members[0].untyped_storage()
    storage = torch.UntypedStorage(old.nbytes(), device=device).copy_(old)
    for tensor in members:
        with _mode_of(tensor):
            twin = torch.empty(0, dtype=tensor.dtype, device=device)
            twin.set_(storage, tensor.storage_offset(), tensor.size(), tensor.stride())
            twin = twin.conj() if tensor.is_conj() else twin
            tensor.data = twin._neg_view() if tensor.is_neg() else twin


def _mode_of(tensor: Any) -> Any:
    return pytorch.loaded().inference_mode(tensor.is_inference())
