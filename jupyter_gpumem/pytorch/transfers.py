"""Copy storages in pieces, so that a copy needs little RAM and can stop at any point.

Call these functions inside `tensors.undisturbed()`. Only `pieces_on_cpu` does that by itself.
"""

import ctypes
import math
from collections.abc import Callable, Iterator
from typing import IO, Any

from ..units import MIB
from . import runtime, tensors
from .layouts import Layout

PIECE = 16 * MIB

# This is called with the size of each finished piece. It may raise an error to stop the copy.
Advance = Callable[[int], None]


def new_storage(size: int, card: int | None) -> Any:
    """Allocate a storage on this GPU, or in CPU RAM if `card` is None."""
    device = "cpu" if card is None else f"cuda:{card}"
    return runtime.loaded().UntypedStorage(size, device=device)


def copy(source: Any, target: Any, advance: Advance, window: Layout | None = None) -> None:
    """Fill the target with all of the source, or with the elements in this window of it."""
    if window is None and source.nbytes() <= PIECE:
        target.copy_(source)
        advance(source.nbytes())
        return
    source_bytes = as_bytes(source)
    target_bytes = as_bytes(target)
    if window is not None:
        shape = [*window.shape, window.item_size]
        source_bytes = source_bytes.as_strided(shape, [*window.strides, 1], window.start)
        target_bytes = target_bytes.view(shape)
    for source_piece, target_piece in _cut(source_bytes, target_bytes):
        target_piece.copy_(_ready_to_copy(source_piece))
        advance(target_piece.numel())


def write(storage: Any, file: IO[bytes], advance: Advance) -> None:
    for piece in pieces_on_cpu(storage):
        file.write(piece)
        advance(len(piece))


def read(file: Any, storage: Any, advance: Advance) -> None:
    for (piece,) in _cut(as_bytes(storage)):
        on_cpu = piece
        if piece.is_cuda:
            on_cpu = runtime.loaded().empty_like(piece, device="cpu")
        if file.readinto(as_buffer(on_cpu)) != piece.numel():
            raise EOFError("the file ends too soon")
        piece.copy_(on_cpu)
        advance(piece.numel())


def pieces_on_cpu(storage: Any) -> Iterator[memoryview]:
    """Yield a storage's bytes in order. Each piece is valid only until the next is asked for."""
    with tensors.undisturbed():
        pieces = list(_cut(as_bytes(storage)))
    for (piece,) in pieces:
        with tensors.undisturbed():
            on_cpu = piece.cpu()
            buffer = as_buffer(on_cpu)
        yield buffer
        del on_cpu  # Otherwise two pieces would be in RAM while the next is made.


def synchronize(cards: set[int]) -> None:
    for card in cards:
        runtime.loaded().cuda.synchronize(card)


def as_bytes(storage: Any) -> Any:
    """Return a tensor of bytes that shows the whole storage."""
    torch = runtime.loaded()
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def as_buffer(tensor: Any) -> memoryview:
    """The buffer is valid while the tensor lives. `numpy()` would make the storage unresizable."""
    array = (ctypes.c_ubyte * tensor.numel()).from_address(tensor.data_ptr())
    return memoryview(array).cast("B")


def _cut(*alike: Any) -> Iterator[tuple[Any, ...]]:
    """Cut byte tensors of one shape at the same places, until the first spans at most a PIECE."""
    first = alike[0]
    if not first.numel():
        return
    reaches = _reaches(first)
    if sum(reaches) < PIECE:
        yield alike
        return
    axis = reaches.index(max(reaches))
    length = max(1, PIECE // first.stride(axis))
    if length >= first.size(axis):
        length = math.ceil(first.size(axis) / 2)
    parts = [tensor.split(length, axis) for tensor in alike]
    for smaller in zip(*parts, strict=True):
        yield from _cut(*smaller)


def _reaches(tensor: Any) -> list[int]:
    """Return the distance from the first element to the last, along each axis."""
    return [(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _ready_to_copy(piece: Any) -> Any:
    """Bring a piece that has gaps to the CPU, together with its gaps.

    PyTorch would first make a dense copy on the GPU, and a full GPU has no room for that.
    """
    if piece.is_contiguous():
        return piece
    span = sum(_reaches(piece)) + 1
    with_gaps = piece.as_strided([span], [1]).cpu()
    return with_gaps.as_strided(piece.shape, piece.stride())
