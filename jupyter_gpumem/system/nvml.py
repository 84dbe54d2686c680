"""Whole cards and the processes on them, from NVIDIA's management library.

These calls can hang. Kernels and servers go through `nvml_thread`.
"""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

NOT_INSTALLED = "no NVIDIA driver is installed (NVML was not found)"
_PROBLEMS = {
    4: "NVML gives no permission to read this card",
    9: "the NVIDIA driver is not loaded",
    12: NOT_INSTALLED,
    15: "NVML says that the GPU is lost; the machine may need a restart",
    18: "NVML and the NVIDIA driver differ in version; a reboot usually mends that",
}
_GARBLES_PROCESSES = "535.54"

numbers: dict[str | None, int] = {}  # of the cards that have been read, by UUID


class Card(NamedTuple):
    """One card. What NVML could not tell is None, and `problem` says why."""

    number: int  # NVML's, as in nvidia-smi; CUDA's may differ
    uuid: str
    name: str
    total: int | None = None
    free: int | None = None
    driver: int | None = None  # the driver's own reserve
    processes: dict[int, int | None] | None = None  # bytes by pid
    problem: str | None = None


class Reading(NamedTuple):
    """All cards at one moment."""

    cards: tuple[Card, ...] = ()
    problem: str | None = None

    def card(self, uuid: str | None) -> Card | None:
        return next((card for card in self.cards if card.uuid == uuid), None)


class Driver(NamedTuple):
    version: str
    cuda: tuple[int, int]  # the newest CUDA that it runs


@functools.cache
def _library() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _explain(error: Exception) -> str:
    if isinstance(error, ImportError):
        return "NVML's bindings are missing (pip install nvidia-ml-py)"
    return _PROBLEMS.get(getattr(error, "value", 0)) or f"NVML answers: {error}"


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def library_is_installed() -> bool:
    """Whether NVML is there at all. This does not start it."""
    if sys.platform == "win32":
        places = {"WINDIR": "System32", "PROGRAMFILES": "NVIDIA Corporation/NVSMI"}
        return any(Path(os.getenv(k, ""), sub, "nvml.dll").exists() for k, sub in places.items())
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def driver() -> Driver | None:
    try:
        nvml = _library()
        cuda = nvml.nvmlSystemGetCudaDriverVersion()
        return Driver(_text(nvml.nvmlSystemGetDriverVersion()), (cuda // 1000, cuda % 1000 // 10))
    except Exception:  # not all of pynvml's errors are NVMLErrors
        return None


def read(with_processes: bool = True) -> Reading:
    try:
        nvml = _library()
        count = nvml.nvmlDeviceGetCount()
    except Exception as error:
        return Reading(problem=_explain(error))
    cards = tuple(_read_card(nvml, number, with_processes) for number in range(count))
    return Reading(cards, None if cards else "NVML finds no GPU")


@functools.cache
def _identify(nvml: Any, number: int) -> tuple[Any, Card]:
    handle = nvml.nvmlDeviceGetHandleByIndex(number)
    uuid, name = nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle)
    numbers[_text(uuid)] = number
    return handle, Card(number, _text(uuid), _text(name))


def _read_card(nvml: Any, number: int, with_processes: bool) -> Card:
    try:
        handle, card = _identify(nvml, number)
    except Exception as error:
        return Card(number, f"unknown-{number}", "Unknown GPU", problem=_explain(error))
    queries: list[Callable[[Any, Any, Card], Card]] = [_with_memory]
    if with_processes:
        queries.append(_with_processes)
    for query in queries:
        try:
            card = query(nvml, handle, card)
        except Exception as error:
            card = card._replace(problem=card.problem or _explain(error))
    return card


def _with_memory(nvml: Any, handle: Any, card: Card) -> Card:
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
    except nvml.NVMLError_FunctionNotFound:  # an old driver, which counts its reserve as used
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    reserve = getattr(memory, "reserved", None)
    return card._replace(total=memory.total, free=memory.free, driver=reserve)


def _with_processes(nvml: Any, handle: Any, card: Card) -> Card:
    entries = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
    with contextlib.suppress(nvml.NVMLError):
        entries = nvml.nvmlDeviceGetGraphicsRunningProcesses(handle) + entries
    if len(entries) > 1 and _text(nvml.nvmlSystemGetDriverVersion()).startswith(_GARBLES_PROCESSES):
        return card._replace(problem=f"driver {_GARBLES_PROCESSES} garbles NVML's process list")
    return card._replace(processes={entry.pid: entry.usedGpuMemory for entry in entries})
