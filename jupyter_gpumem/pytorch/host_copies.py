"""Move tensors' data between a card and the host in place, so that every alias follows.

Use it inside `undisturbed()`.
"""

from typing import Any

from . import runtime
from .layouts import Layout, extent_of, layout_of
from .transfers import PIECE


class HostCopy:
    """Tensors that share a storage, copied to the host. Making the copy changes nothing."""

    def __init__(self, members: list[Any]) -> None:
        self.members = members
        self.device = members[0].device
        layouts = [layout_of(tensor) for tensor in members]
        extent = extent_of(layouts)
        self.bytes = extent.bytes
        torch = runtime.loaded()
        self._data = torch.empty(extent.bytes, dtype=torch.uint8, device="cpu")
        widest = max(members, key=lambda tensor: tensor.untyped_storage().nbytes())
        if extent.is_gathered:
            self._layouts = [_gather(widest, layouts[0], self._data)] * len(members)
        else:
            self._data.copy_(_bytes_at(widest, extent.start, extent.bytes))
            self._layouts = [each._replace(start=each.start - extent.start) for each in layouts]

    def move_to_host(self) -> None:
        self._assign(self._data)

    def move_to_card(self) -> None:
        self._assign(self._data.to(self.device))

    def _assign(self, data: Any) -> None:
        for tensor, layout in zip(self.members, self._layouts, strict=True):
            point_at(tensor, data.untyped_storage(), layout)


def point_at(tensor: Any, storage: Any, layout: Layout | None = None) -> None:
    """Give the tensor another storage, on any device. With no layout, it keeps its own."""
    offset, strides = tensor.storage_offset(), tensor.stride()
    if layout:
        offset = layout.start // layout.item_size
        strides = [stride // layout.item_size for stride in layout.strides]
    with runtime.loaded().inference_mode(tensor.is_inference()):
        twin = runtime.loaded().empty(0, dtype=tensor.dtype, device=storage.device)
        twin.set_(storage, offset, tensor.shape, strides)
        if tensor.is_conj():
            twin = twin.conj()
        if tensor.is_neg():
            twin = twin._neg_view()
        tensor.data = twin


def _gather(tensor: Any, layout: Layout, into: Any) -> Layout:
    """Copy the elements densely, and return their new layout.

    `tensor.cpu()` would first make a dense copy on the card, which a full card has no room for.
    """
    shape, strides = [*layout.shape, layout.item_size], [*layout.strides, 1]
    source = _bytes_at(tensor, layout.start, layout.end - layout.start).as_strided(shape, strides)
    target = into.view(shape)
    _copy_in_pieces(source, target)
    return Layout(0, layout.shape, target.stride()[:-1], layout.item_size)


def _copy_in_pieces(source: Any, target: Any) -> None:
    reaches = [(n - 1) * stride for n, stride in zip(source.shape, source.stride(), strict=True)]
    span = sum(reaches) + 1
    if span <= PIECE:
        piece = source.as_strided([span], [1]).cpu()
        target.copy_(piece.as_strided(source.shape, source.stride()))
        return
    widest = reaches.index(max(reaches))
    for halves in zip(source.chunk(2, widest), target.chunk(2, widest), strict=True):
        _copy_in_pieces(*halves)


def _bytes_at(tensor: Any, address: int, length: int) -> Any:
    storage = tensor.untyped_storage()
    window = runtime.loaded().empty(0, dtype=runtime.loaded().uint8, device=tensor.device)
    return window.set_(storage, address - storage.data_ptr(), [length], [1])
