"""What each action did, or in a dry run would do."""

from dataclasses import dataclass, field
from typing import Literal

Verb = Literal["clean", "free", "detach", "offload", "compact"]
NO_OBJECT = "no Python object"  # This is the path of memory that has no name.


@dataclass(frozen=True)
class StillHeld:
    """Something else that keeps the memory which an action let go of."""

    path: str
    bytes: int


@dataclass(frozen=True)
class Left:
    """Tensors that an action declined to change."""

    path: str
    bytes: int
    reason: str


@dataclass(frozen=True)
class Reclaimed:
    """The result of `clean`, `free`, `detach`, `offload` or `compact`."""

    command: Verb
    dry_run: bool
    freed: int | None
    allocated_freed: int | None
    dropped: tuple[str, ...] = ()  # the variables changed, then the hidden references
    still_held_by: tuple[StillHeld, ...] = ()
    ends_debug: bool = False
    left: tuple[Left, ...] = ()
    _variables: tuple[str, ...] = field(default=(), repr=False)  # those named, and then
    _aliases: tuple[str, ...] = field(default=(), repr=False)  # others that have the same tensors
    _names_for_a_retry: tuple[str, ...] = field(default=(), repr=False)  # They include tied ones.
    _stays_parked: bool = field(default=False, repr=False)  # Some of what was left does.
    _pinned_freed: int = field(default=0, repr=False)  # of the host's RAM
    _parked_freed: int = field(default=0, repr=False)
    _notes: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Parked:
    """The result of `park`."""

    dry_run: bool
    bytes: int  # that this call moved
    freed: int
    allocated_freed: int
    left: tuple[Left, ...] = ()
    on_disk: str | None = None  # the folder, if the RAM had no room
    _earlier: int = field(default=0, repr=False)  # bytes that were parked already
    _threads: tuple[str, ...] = field(default=(), repr=False)  # that may use what was parked


@dataclass(frozen=True)
class Resumed:
    """The result of `resume`."""

    dry_run: bool
    bytes: int
    left: tuple[Left, ...] = ()
    _cards: tuple[int, ...] = field(default=(), repr=False)
    _still_parked: int = field(default=0, repr=False)
    _still_offloaded: int = field(default=0, repr=False)


@dataclass(frozen=True)
class Skipped:
    """A variable that could not be kept, or was not restored."""

    name: str
    reason: str


@dataclass(frozen=True)
class WaitingFile:
    """A file of kept variables that have not all been restored."""

    path: str
    notebook: str | None
    time: float  # when it was written, in seconds since 1970
    bytes: int
    variables: tuple[str, ...]


@dataclass(frozen=True)
class Waiting:
    """The result of `restore --list`, and the notice of one notebook's files."""

    files: tuple[WaitingFile, ...]  # newest first
    _newest: str | None = field(default=None, repr=False)  # the file that a bare `restore` takes
    _others_bytes: int = field(default=0, repr=False)


@dataclass(frozen=True)
class DetachedJob:
    """A process that the user started to outlast the kernel, and that a release leaves running."""

    pid: int
    command: str
    in_kernels_group: bool  # Jupyter itself ends that process group when it restarts the kernel.


@dataclass(frozen=True)
class Release:
    """What ends with this process."""

    pid: int
    dry_run: bool
    bytes: int | None  # on all cards: this process's and its descendants'
    descendants: tuple[int, ...]
    variables: tuple[str, ...]
    kept: str | None = None  # the file that they were written to
    lost: tuple[Skipped, ...] = ()  # those that are not in it
    detached: tuple[DetachedJob, ...] = ()
    needs_force: bool = False  # `lost` has more than handles, and what a dead context has lost.
    waiting: tuple[WaitingFile, ...] = ()  # this notebook's earlier files
    _kept_names: tuple[str, ...] = field(default=(), repr=False)
    _kept_bytes: int = field(default=0, repr=False)
    _with_graphs: tuple[str, ...] = field(default=(), repr=False)
    _not_kept: tuple[str, ...] = field(default=(), repr=False)  # changes inside modules
    _is_out_of_sight: bool = field(default=False, repr=False)  # A bare `restore` will not find it.


@dataclass(frozen=True)
class Restored:
    """The result of `restore`."""

    path: str
    dry_run: bool
    restored: tuple[str, ...]
    skipped: tuple[Skipped, ...]
    waiting: tuple[WaitingFile, ...] = ()  # this notebook's other files
    _bytes: int = field(default=0, repr=False)
    _notes: tuple[str, ...] = field(default=(), repr=False)
    _not_kept: tuple[str, ...] = field(default=(), repr=False)  # changes inside modules
    _needs_replace: bool = field(default=False, repr=False)
    _is_the_newest: bool = field(default=True, repr=False)


@dataclass(frozen=True)
class Killed:
    """The result of `kill`."""

    pid: int
    dry_run: bool
    ended: tuple[int, ...]
    freed: int | None
    name: str | None


@dataclass(frozen=True)
class PickedCard:
    """One of the cards that `pick` chose."""

    nvml_index: int
    uuid: str
    name: str
    free: int


@dataclass(frozen=True)
class Picked:
    """The result of `pick`."""

    value: str  # for CUDA_VISIBLE_DEVICES
    devices: tuple[PickedCard, ...]
    applied: bool


@dataclass(frozen=True)
class Autoload:
    """Whether every kernel of this environment loads the extension."""

    enabled: bool
    path: str
