"""Split a batch for gradient accumulation."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


def micro_batches(
    batch: Any, size: int, *, ignore_index: int | None = None, targets: torch.Tensor | None = None
) -> Iterator[tuple[Any, float]]:
    """Yield parts of at most `size` samples, each with the weight for its mean loss.

    The weighted gradients add up to the whole batch's, also when the last part is smaller:

        for (x, y), weight in micro_batches((inputs, labels), 8):
            (loss_fn(model(x), y) * weight).backward()

    `batch` is a tensor, or tuples, lists and mappings of them, split along the first dimension.
    Where the loss is a mean over the targets that are not `ignore_index`, as with padded tokens,
    pass those `targets` too, and the parts are weighted by how many of them each has.
    """
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise ValueError(f"size must be a whole number of at least 1, not {size!r}")
    if (targets is None) != (ignore_index is None):
        raise ValueError("give both targets and ignore_index, or neither")
    lengths = set(_lengths((batch, targets)))
    if len(lengths) != 1:
        found = f"these have the lengths {sorted(lengths)}" if lengths else "it has none"
        raise ValueError(f"the batch needs tensors of one length in their first dimension; {found}")
    length = lengths.pop()
    parts = [slice(start, min(start + size, length)) for start in range(0, length, size)]
    if targets is None or ignore_index is None:
        counts = [part.stop - part.start for part in parts]
    else:
        counts = [int((targets[part] != ignore_index).sum()) for part in parts]
    total = sum(counts)
    # The mean over no targets is NaN, which a weight of 0 would not cancel: skip such a part.
    return (
        (_take(batch, part, length), n / total) for part, n in zip(parts, counts, strict=True) if n
    )


def _lengths(value: Any) -> Iterator[int]:
    if isinstance(value, torch.Tensor):
        yield from value.shape[:1]
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _lengths(item)


def _take(value: Any, part: slice, length: int) -> Any:
    """The same structure, with these samples of each tensor and of each per-sample list."""
    if isinstance(value, torch.Tensor):
        return value[part] if value.dim() else value
    if isinstance(value, Mapping):
        return {key: _take(item, part, length) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        return value
    if len(value) == length and next(_lengths(value), None) is None:
        return value[part]
    items = [_take(item, part, length) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
