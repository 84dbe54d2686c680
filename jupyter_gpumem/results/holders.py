"""These records are the answer to `why`."""

from dataclasses import dataclass, field
from typing import Literal

from .fixes import Fix

Reason = Literal["cublas", "autocast", "autograd_cycle", "native", "not_searched"]
UnreleasableReason = Literal["compiled", "cuda_graph", "mem_pool", "unowned_pool", "fragmentation"]

# These roles of a holder's bytes are the keys of its `parts`.
PARAMETERS = "parameters"
GRADIENTS = "gradients"
OPTIMIZER_STATE = "optimizer_state"
GRAPH = "graph"
TENSORS = "tensors"
MODEL_ROLES = (PARAMETERS, GRADIENTS, OPTIMIZER_STATE)


@dataclass(frozen=True)
class Content:
    """A part of a holder. In its path, `[*]` stands for every item or layer."""

    path: str
    bytes: int
    description: str


@dataclass(frozen=True)
class Holder:
    """One root's memory on one GPU, and the gentlest step that frees it."""

    path: str
    device: int
    bytes: int
    shared_with: tuple[str, ...] = ()
    origin: int | None = None
    hidden: bool = False
    fix: str | None = None
    frees: int | None = None
    advice: str = ""
    description: str = ""
    before_tracking: bool = False
    deleted: str | None = None  # The memory was under this variable, which has been deleted.
    parts: dict[str, int] = field(default_factory=dict)
    pins: int = 0  # Its blocks keep this many bytes of unused cache from being released.
    contents: tuple[Content, ...] = ()  # This is filled in only for `why NAME`.
    _fix: Fix | None = field(default=None, repr=False)
    _root: str = field(default="", repr=False)  # The path starts with this label.
    _just_deleted: bool = field(default=False, repr=False)
    _compactable: str | None = field(default=None, repr=False)  # `compact` can move this variable.
    _in_traceback: bool = field(default=False, repr=False)
    _at_least: bool = field(default=False, repr=False)  # The search ran out of time.


@dataclass(frozen=True)
class Unexplained:
    """Memory that no Python object was seen to hold."""

    reason: Reason
    device: int
    bytes: int
    origin: int | None
    before_tracking: bool
    description: str
    fix: str  # This is empty if no step is worth its cost.
    advice: str = ""
    _ends_the_kernel: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Unreleasable:
    """Memory that no tensor uses, and that `empty_cache()` does not give back."""

    reason: UnreleasableReason
    device: int
    bytes: int
    held_by: tuple[str, ...]
    description: str
    fix: str | None
    advice: str
    _fix: Fix | None = field(default=None, repr=False)


@dataclass(frozen=True)
class ParkedHolder:
    """One root's tensors that are parked or spilled off one GPU until `resume`."""

    path: str
    device: int
    bytes: int
    description: str


@dataclass(frozen=True)
class Holders:
    """The holders, largest first. Their bytes and `unexplained` add up to what is allocated."""

    holders: tuple[Holder, ...] = ()
    unexplained: int = 0
    unexplained_parts: tuple[Unexplained, ...] = ()
    complete: bool = True
    unreleasable: tuple[Unreleasable, ...] = ()
    parked: tuple[ParkedHolder, ...] = ()
    spilled: tuple[ParkedHolder, ...] = ()
    _name: str | None = field(default=None, repr=False)
