"""Where each card's memory is, and who is on the cards."""

from dataclasses import dataclass
from typing import Literal


def label(nvml_index: int | None, index: int | None = None) -> str:
    """By `nvidia-smi`'s number, which every process shares, with PyTorch's where that differs."""
    if nvml_index is None:
        return f"GPU {index}"
    return f"GPU {nvml_index}" + ("" if index in (None, nvml_index) else f" (cuda:{index})")


@dataclass(frozen=True)
class DeviceAccount:
    """One card. The known parts, `allocated` to `free`, sum to `total`."""

    index: int | None
    nvml_index: int | None
    uuid: str | None
    name: str
    total: int | None
    allocated: int | None
    cached: int | None
    overhead: int | None
    other_processes: int | None
    driver: int | None
    unattributed: int | None
    free: int | None
    releasable: int | None = None  # the part of `cached` that empty_cache() would give back
    notes: tuple[str, ...] = ()  # why something is unknown
    parked: int = 0  # this process's tensors that are off the card, and so no part of the sum

    @property
    def label(self) -> str:
        return label(self.nvml_index, self.index)


@dataclass(frozen=True)
class Account:
    """All cards, and the host's RAM."""

    pid: int
    devices: tuple[DeviceAccount, ...]
    host_used: int | None = None  # by this process
    host_available: int | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Resident:
    """One process on one card."""

    pid: int  # as NVML gives it
    uuid: str
    nvml_index: int
    bytes: int | None
    kind: Literal["kernel", "orphan", "other"] = "other"
    notebook: str | None = None
    local_pid: int | None = None  # None where the pid could not be shown to be a process here
    name: str | None = None
    command: str | None = None
    user: str | None = None
    mine: bool = False
    started: float | None = None  # of an orphan: when its oldest keeper did
    kept_by: tuple[int, ...] = ()
    note: str | None = None
    started_by: int | None = None  # the pid of the kernel that it descends from
    _is_the_desktops: bool = False


@dataclass(frozen=True)
class Residents:
    """The answer to `processes`."""

    processes: tuple[Resident, ...]
    notes: tuple[str, ...] = ()
