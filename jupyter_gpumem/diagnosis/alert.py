"""A warning, before it is worded for a terminal or a notebook."""

from dataclasses import dataclass
from typing import Literal

from ..holders.answer import Holder, Unexplained


@dataclass(frozen=True)
class Alert:
    kind: Literal["empty_cache", "growth", "imbalance"]
    headline: str
    cause: tuple[object, ...]  # it is not shown again while this stays the same
    holders: tuple[Holder | Unexplained, ...] = ()
    notes: tuple[str, ...] = ()
