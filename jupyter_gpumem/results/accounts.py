"""Where each GPU's memory is, and which processes use the GPUs."""

from dataclasses import dataclass
from typing import Literal


def label(nvml_index: int | None, index: int | None = None) -> str:
    """Name a GPU by its number in `nvidia-smi`, and add PyTorch's number where that differs."""
    if nvml_index is None:
        return f"GPU {index}"
    if index in (None, nvml_index):
        return f"GPU {nvml_index}"
    return f"GPU {nvml_index} (cuda:{index})"


@dataclass(frozen=True)
class DeviceAccount:
    """One GPU's memory. The known parts, `allocated` to `free`, sum to `total`."""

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
    releasable: int | None = None  # empty_cache() would give back this part of `cached`.
    notes: tuple[str, ...] = ()  # These say why a figure is unknown.
    parked: int = 0  # These bytes have left the GPU, so they are no part of the sum.
    spilled: int = 0  # These are in CPU RAM, and are no part of it either.

    @property
    def label(self) -> str:
        return label(self.nvml_index, self.index)


@dataclass(frozen=True)
class Account:
    """The memory of all GPUs, and the CPU RAM."""

    pid: int
    devices: tuple[DeviceAccount, ...]
    host_used: int | None = None  # This process uses this much CPU RAM.
    host_available: int | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Resident:
    """One process on one GPU."""

    pid: int  # NVML reports this pid, which may be from outside a container.
    uuid: str
    nvml_index: int
    bytes: int | None
    kind: Literal["kernel", "orphan", "other"] = "other"
    notebook: str | None = None
    local_pid: int | None = None  # This is None unless the process was identified here.
    name: str | None = None
    command: str | None = None
    user: str | None = None
    mine: bool = False
    started: float | None = None  # For an orphan, this is the start of the oldest in `kept_by`.
    kept_by: tuple[int, ...] = ()
    note: str | None = None
    started_by: int | None = None  # The process descends from the kernel with this pid.
    _is_the_desktops: bool = False


@dataclass(frozen=True)
class Residents:
    """The answer to `processes`."""

    processes: tuple[Resident, ...]
    notes: tuple[str, ...] = ()
