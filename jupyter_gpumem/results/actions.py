"""The results of the commands that change something. A dry run gives the predicted result."""

from dataclasses import dataclass, field
from typing import Literal

Verb = Literal["clean", "free", "detach", "offload", "compact"]
NO_OBJECT = "no Python object"  # This is the path of memory that has no name.
SPILLED_TENSORS = "spilled tensors"


@dataclass(frozen=True)
class StillHeld:
    """Something that still holds memory which a command was meant to free."""

    path: str
    bytes: int


@dataclass(frozen=True)
class Left:
    """Tensors that a command left unchanged, and the reason."""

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
    dropped: tuple[str, ...] = ()  # This lists the changed variables, then the hidden references.
    still_held_by: tuple[StillHeld, ...] = ()
    ends_debug: bool = False
    left: tuple[Left, ...] = ()
    # These three are the parts of `dropped`. An alias is a variable with some of the same tensors.
    _variables: tuple[str, ...] = field(default=(), repr=False)
    _aliases: tuple[str, ...] = field(default=(), repr=False)
    _hidden: tuple[str, ...] = field(default=(), repr=False)
    # These are the paths of values that were not on a GPU, and that `free` deleted with the rest.
    _other_values: tuple[str, ...] = field(default=(), repr=False)
    # An offload of these names would also move the tensors that were left because they are shared.
    _names_for_a_retry: tuple[str, ...] = field(default=(), repr=False)
    _stays_parked: bool = field(default=False, repr=False)  # Some of `left` is parked.
    _pinned_freed: int = field(default=0, repr=False)
    _parked_freed: int = field(default=0, repr=False)
    _spilled_freed: int = field(default=0, repr=False)
    _notes: tuple[str, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Parked:
    """The result of `park`."""

    dry_run: bool
    bytes: int  # This counts only what this call moved.
    freed: int
    allocated_freed: int
    left: tuple[Left, ...] = ()
    on_disk: str | None = None  # This names the folder, if CPU RAM had too little room.
    _earlier: int = field(default=0, repr=False)  # These bytes were parked already.
    _threads: tuple[str, ...] = field(default=(), repr=False)  # These can reach a parked tensor.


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
    time: float  # The file was written at this time, in seconds since 1970.
    bytes: int
    variables: tuple[str, ...]


@dataclass(frozen=True)
class Waiting:
    """The result of `restore --list`, and the notice of one notebook's files."""

    files: tuple[WaitingFile, ...]  # The newest file comes first.
    _newest: str | None = field(default=None, repr=False)  # A bare `restore` takes this file.
    _others_bytes: int = field(default=0, repr=False)


@dataclass(frozen=True)
class DetachedJob:
    """A process that the user started to outlast the kernel, and that a release leaves running."""

    pid: int
    command: str
    in_kernels_group: bool  # Jupyter itself ends that process group when it restarts the kernel.


@dataclass(frozen=True)
class Release:
    """The result of `release`, which describes what ends with this process."""

    pid: int
    dry_run: bool
    bytes: int | None  # This process and its descendants use this much, on all GPUs together.
    descendants: tuple[int, ...]
    variables: tuple[str, ...]
    kept: str | None = None  # The variables were written to this file.
    lost: tuple[Skipped, ...] = ()  # These variables are not in the file.
    detached: tuple[DetachedJob, ...] = ()
    needs_force: bool = False  # `lost` has data, besides handles and what a dead context took.
    waiting: tuple[WaitingFile, ...] = ()  # These are this notebook's earlier files.
    _kept_names: tuple[str, ...] = field(default=(), repr=False)
    _kept_bytes: int = field(default=0, repr=False)
    _with_graphs: tuple[str, ...] = field(default=(), repr=False)
    _not_kept: tuple[str, ...] = field(default=(), repr=False)  # These are changes inside modules.
    _is_out_of_sight: bool = field(default=False, repr=False)  # A bare `restore` will not find it.


@dataclass(frozen=True)
class Restored:
    """The result of `restore`."""

    path: str
    dry_run: bool
    restored: tuple[str, ...]
    skipped: tuple[Skipped, ...]
    waiting: tuple[WaitingFile, ...] = ()  # These are this notebook's other files.
    _bytes: int = field(default=0, repr=False)
    _notes: tuple[str, ...] = field(default=(), repr=False)
    _not_kept: tuple[str, ...] = field(default=(), repr=False)  # These are changes inside modules.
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
    """One of the GPUs that `pick` chose."""

    nvml_index: int
    uuid: str
    name: str
    free: int


@dataclass(frozen=True)
class Picked:
    """The result of `pick`."""

    value: str  # This is the value for CUDA_VISIBLE_DEVICES.
    devices: tuple[PickedCard, ...]
    applied: bool


@dataclass(frozen=True)
class Autoload:
    """Whether every kernel of this environment loads the extension."""

    enabled: bool
    path: str
