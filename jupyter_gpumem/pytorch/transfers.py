"""Copy storages in pieces, so that a copy needs little RAM and can stop at any point.

Use it inside `undisturbed()`.
"""

import ctypes
from collections.abc import Callable, Iterator
from typing import IO, Any

from ..units import MIB
from . import runtime
from .layouts import Layout

PIECE = 16 * MIB

Advance = Callable[[int], None]  # is told the size of each piece, and may raise to stop the copy


def new_storage(size: int, card: int | None) -> Any:
    """With no card, on the host."""
    return runtime.loaded().UntypedStorage(size, device="cpu" if card is None else f"cuda:{card}")


def copy(source: Any, target: Any, advance: Advance, window: Layout | None = None) -> None:
    """Fill the target with all of the source, or with the elements in this window of it."""
    if window is None and source.nbytes() <= PIECE:
        target.copy_(source)
        advance(source.nbytes())
        return
    theirs, ours = as_bytes(source), as_bytes(target)
    if window is not None:
        shape = [*window.shape, window.item_size]
        theirs, ours = (
            theirs.as_strided(shape, [*window.strides, 1], window.start),
            ours.view(shape),
        )
    _copy_in_pieces(theirs, ours, advance)


def _copy_in_pieces(source: Any, target: Any, advance: Advance) -> None:
    reaches = [(n - 1) * stride for n, stride in zip(source.shape, source.stride(), strict=True)]
    span = sum(reaches) + 1
    if span > PIECE:
        widest = reaches.index(max(reaches))
        for halves in zip(source.chunk(2, widest), target.chunk(2, widest), strict=True):
            _copy_in_pieces(halves[0], halves[1], advance)
        return
    if not source.is_contiguous():
        # PyTorch would first make a dense copy on the GPU, which a full one has no room for.
        with_gaps = source.as_strided([span], [1]).cpu()
        source = with_gaps.as_strided(source.shape, source.stride())
    target.copy_(source)
    advance(target.numel())


def write(storage: Any, file: IO[bytes], advance: Advance) -> None:
    for piece in _pieces(storage):
        on_host = piece.cpu()
        file.write(as_buffer(on_host))
        advance(piece.numel())
        del on_host  # before the next is made


def read(file: Any, storage: Any, advance: Advance) -> None:
    for piece in _pieces(storage):
        on_host = runtime.loaded().empty_like(piece, device="cpu") if piece.is_cuda else piece
        if file.readinto(as_buffer(on_host)) != piece.numel():
            raise EOFError("the file ends too soon")
        piece.copy_(on_host)
        advance(piece.numel())


def synchronize(cards: set[int]) -> None:
    for card in cards:
        runtime.loaded().cuda.synchronize(card)


def as_bytes(storage: Any) -> Any:
    """A tensor of all of it."""
    torch = runtime.loaded()
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _pieces(storage: Any) -> Iterator[Any]:
    whole, size = as_bytes(storage), storage.nbytes()
    for start in range(0, size, PIECE):
        yield whole if size <= PIECE else whole[start : start + PIECE]


def as_buffer(tensor: Any) -> memoryview:
    """It is valid while the tensor lives. `numpy()` would lock its size for good."""
    return memoryview((ctypes.c_ubyte * tensor.numel()).from_address(tensor.data_ptr())).cast("B")
