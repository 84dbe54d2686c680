"""The answer to `why`. It has names and numbers only, so it keeps nothing alive."""

from dataclasses import dataclass, field
from typing import Literal

from ..ledger.cache import Cache

Reason = Literal["cublas", "autograd_cycle", "native", "not_searched"]


@dataclass(frozen=True)
class Holder:
    path: str
    device: int
    bytes: int
    shared_with: tuple[str, ...]
    origin: int | None
    hidden: bool
    fix: str | None
    frees: int | None
    advice: str
    description: str
    before_tracking: bool
    deleted: str | None  # the variable that it was under, if that is gone
    parts: dict[str, int]
    pins: int  # unused cache that its blocks keep from being given back


@dataclass(frozen=True)
class Unexplained:
    reason: Reason
    device: int
    bytes: int
    origin: int | None
    before_tracking: bool
    description: str
    fix: str


@dataclass(frozen=True)
class Holders:
    holders: tuple[Holder, ...] = ()
    unexplained: int = 0
    unexplained_parts: tuple[Unexplained, ...] = ()
    complete: bool = True
    _name: str | None = field(default=None, repr=False)
    _unused: Cache = field(default=Cache(), repr=False)
