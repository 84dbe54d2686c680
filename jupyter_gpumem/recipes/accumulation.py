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
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise ValueError(f"size must be a whole number of at least 1, not {size!r}")
    if (targets is None) != (ignore_index is None):
        raise ValueError("give both targets and ignore_index, or neither")
    length = batches.sample_count(batch, None if targets is None else len(targets))
    parts = [slice(start, min(start + size, length)) for start in range(0, length, size)]
    if targets is None or ignore_index is None:
        counts = [part.stop - part.start for part in parts]
    else:
        counts = [int((targets[part] != ignore_index).sum()) for part in parts]
    total = sum(counts)
    if len(parts) == 1:
        return iter([(batch, 1.0)] if total else [])
    batches.split(batch, slice(0), length)  # so that a refusal comes from this call
    # The mean over no targets is NaN, which a weight of 0 would not cancel: skip such a part.
    return (
        (batches.split(batch, part, length), n / total)
        for part, n in zip(parts, counts, strict=True)
        if n
    )
