"""DataParallel with a smaller share for its first GPU."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import torch
from torch.nn.parallel._functions import Scatter


class BalancedDataParallel(torch.nn.DataParallel):  # type: ignore[type-arg]
    """Gives the first GPU `first_share` of each batch, and splits the rest evenly.

    The first GPU also gathers the outputs and keeps the optimizer's state, so an even split
    fills it first. Other arguments are DataParallel's. A loss computed inside `forward` comes
    back as one mean for each GPU: weight those by `shares(batch_size)`.
    """

    def __init__(
        self, module: torch.nn.Module, first_share: float, *args: Any, **kwargs: Any
    ) -> None:
        if not 0 < first_share < 1:
            raise ValueError(f"first_share must be a fraction between 0 and 1, not {first_share!r}")
        super().__init__(module, *args, **kwargs)
        self.first_share = first_share

    def shares(self, batch_size: int) -> list[int]:
        """Return the number of samples for each GPU that gets any."""
        others = len(self.device_ids) - 1
        if others < 1 or batch_size < 2:
            return [batch_size]
        first = max(1, round(batch_size * self.first_share))
        first = min(first, batch_size - 1)
        even_share, extra = divmod(batch_size - first, others)
        shares = [first] + [even_share + 1] * extra
        if even_share:
            shares += [even_share] * (others - extra)
        return shares

    def scatter(
        self,
        inputs: tuple[Any, ...],
        kwargs: dict[str, Any] | None,
        device_ids: Sequence[int | torch.device],
    ) -> Any:
        size = self._batch_size((inputs, kwargs))
        if size is None:
            return super().scatter(inputs, kwargs, device_ids)
        shares = self.shares(size)
        parts = self._split((inputs, kwargs or {}), shares, device_ids[: len(shares)])
        return tuple(zip(*parts, strict=True))

    def _batch_size(self, value: Any) -> int | None:
        """Return the length of the first tensor in `value` that is not a scalar."""
        if isinstance(value, torch.Tensor) and value.dim():
            return value.size(self.dim)
        if isinstance(value, dict):
            value = list(value.values())
        if isinstance(value, list | tuple):
            for item in value:
                size = self._batch_size(item)
                if size is not None:
                    return size
        return None

    def _split(self, value: Any, shares: list[int], devices: Sequence[Any]) -> list[Any]:
        """Return one copy of `value` for each GPU, with that GPU's samples."""
        if isinstance(value, torch.Tensor):
            if not value.dim():
                return [value.to(device) for device in devices]
            if value.size(self.dim) != sum(shares):
                raise ValueError(
                    f"A tensor has {value.size(self.dim)} samples along dimension {self.dim}, "
                    f"but the batch has {sum(shares)}. Give every input the same number."
                )
            return list(Scatter.apply(devices, shares, self.dim, value))
        if isinstance(value, dict) and value:
            values_by_gpu = self._split(list(value.values()), shares, devices)
            return [dict(zip(value, values, strict=True)) for values in values_by_gpu]
        if isinstance(value, list | tuple) and value:
            split_items = [self._split(item, shares, devices) for item in value]
            items_by_gpu = zip(*split_items, strict=True)
            if hasattr(value, "_fields"):  # A named tuple takes its items as arguments.
                return list(starmap(type(value), items_by_gpu))
            return list(map(type(value), items_by_gpu))
        return [value] * len(shares)
