"""Split a batch for gradient accumulation."""

from collections.abc import Iterator
from typing import Any

import torch

from . import batches


def micro_batches(
    batch: Any, size: int, *, ignore_index: int | None = None, targets: torch.Tensor | None = None
) -> Iterator[tuple[Any, float]]:
    """Yield parts of at most `size` samples, each with the weight for its mean loss.

    The weighted gradients add up to the whole batch's, also when the last part is smaller:

        for (x, y), weight in micro_batches((inputs, labels), 8):
            (loss_fn(model(x), y) * weight).backward()

    `batch` is a tensor or an array, or tuples, lists and mappings of them, split along the first
    dimension. A list with an item for each sample is split by its items. A batch that could be
    read in two ways raises ValueError.

    Where the loss is a mean over the targets that are not `ignore_index`, as with padded tokens,
    pass those `targets` too, and the parts are weighted by how many of them each has.
    """
    batches.check_size("size", size)
    if (targets is None) != (ignore_index is None):
        raise ValueError("Pass both targets and ignore_index, or neither.")
    known_length = None if targets is None else len(targets)
    length = batches.sample_count(batch, known_length)

    parts = []
    total = 0
    for start in range(0, length, size):
        part = slice(start, min(start + size, length))
        count = part.stop - part.start
        if targets is not None and ignore_index is not None:
            count = int((targets[part] != ignore_index).sum())
        # The mean over no targets is NaN, which a weight of 0 would not cancel.
        if count:
            parts.append((part, count))
            total += count

    if 0 < length <= size:
        return iter([(batch, 1.0)] if total else [])
    # A batch that cannot be split is refused by this call, and not later by the loop.
    batches.split(batch, slice(0), length)
    return ((batches.split(batch, part, length), count / total) for part, count in parts)
