"""DataParallel with a smaller share for its first card."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.parallel._functions import Scatter


class BalancedDataParallel(torch.nn.DataParallel):  # type: ignore[type-arg]
    """Gives the first card `first_share` of each batch, and splits the rest evenly.

    The first card also gathers the outputs and keeps the optimizer's state, so an even split
    fills it first. Other arguments are DataParallel's. A loss computed inside `forward` comes
    back as one mean for each card: weight those by `shares(batch_size)`.
    """

    def __init__(
        self, module: torch.nn.Module, first_share: float, *args: Any, **kwargs: Any
    ) -> None:
        if not 0 < first_share < 1:
            raise ValueError(f"first_share is a fraction between 0 and 1, not {first_share!r}")
        super().__init__(module, *args, **kwargs)
        self.first_share = first_share

    def shares(self, batch_size: int) -> list[int]:
        """How many samples go to each card that gets any."""
        others = len(self.device_ids) - 1
        if others < 1 or batch_size < 2:
            return [batch_size]
        first = min(max(1, round(batch_size * self.first_share)), batch_size - 1)
        each, extra = divmod(batch_size - first, others)
        return [first, *filter(None, (each + (card < extra) for card in range(others)))]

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
        if isinstance(value, torch.Tensor):
            return value.size(self.dim) if value.dim() else None
        value = list(value.values()) if isinstance(value, dict) else value
        items = value if isinstance(value, list | tuple) else ()
        return next((n for n in map(self._batch_size, items) if n is not None), None)

    def _split(self, value: Any, shares: list[int], devices: Sequence[Any]) -> list[Any]:
        """One copy of `value` for each card, with that card's samples."""
        if isinstance(value, torch.Tensor):
            if not value.dim():
                return [value.to(device) for device in devices]
            if value.size(self.dim) != sum(shares):
                raise ValueError(
                    f"a tensor has {value.size(self.dim)} samples along dimension {self.dim}, "
                    f"and the batch has {sum(shares)}"
                )
            return list(Scatter.apply(devices, shares, self.dim, value))
        if isinstance(value, dict) and value:
            values = self._split(list(value.values()), shares, devices)
            return [dict(zip(value, each, strict=True)) for each in values]
        if isinstance(value, list | tuple) and value:
            columns = zip(*(self._split(item, shares, devices) for item in value), strict=True)
            return [
                type(value)(*c) if hasattr(value, "_fields") else type(value)(c) for c in columns
            ]
        return [value] * len(shares)
