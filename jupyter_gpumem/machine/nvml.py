"""Whole cards and the processes on them, from NVIDIA's management library.

These calls can hang. Kernels and servers go through `nvml_thread`.
"""

import contextlib
import ctypes
import functools
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .torch_build import installed_build

_NOT_FOUND = 12
_PROBLEMS = {
    4: "NVML gives no permission to read this card",
    9: "the NVIDIA driver is not loaded",
    15: "NVML says that the GPU is lost; the machine may need a restart",
    18: "NVML and the NVIDIA driver differ in version; a reboot usually mends that",
}
_GARBLES_PROCESSES = re.compile(r"535\.(4[3-9]|[5-7]\d|8[0-5])\b")  # from 535.43 until 535.86

_numbers: dict[str | None, int] = {}  # of the cards that have been read


class Card(NamedTuple):
    """One card, or one MIG instance. What NVML could not tell is None, and `problem` says why."""

    number: int  # NVML's, as in nvidia-smi; CUDA's may differ. An instance has its GPU's
    uuid: str
    name: str
    total: int | None = None
    free: int | None = None
    driver: int | None = None  # the driver's own reserve
    processes: dict[int, int | None] | None = None  # bytes by pid
    problem: str | None = None
    drawing: frozenset[int] = frozenset()  # the processes with a graphics context
    computing: frozenset[int] = frozenset()  # and those with a CUDA context
    capability: tuple[int, int] | None = None

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")


class Reading(NamedTuple):
    """All cards at one moment."""

    cards: tuple[Card, ...] = ()
    problem: str | None = None

    def card(self, uuid: str | None) -> Card | None:
        return next((card for card in self.cards if bare(card.uuid) == bare(uuid)), None)


class Driver(NamedTuple):
    version: str
    cuda: tuple[int, int]  # the newest CUDA that it runs


def bare(uuid: str | None) -> str | None:
    """Without NVML's "GPU-" or "MIG-": CUDA does not say which a device is."""
    return uuid and uuid.partition("-")[2]


def number_of(uuid: str | None) -> int | None:
    """From earlier readings alone."""
    return _numbers.get(bare(uuid))


@functools.cache
def _library() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _explain(error: Exception) -> str:
    if isinstance(error, ImportError):
        return "NVML's bindings are missing (pip install nvidia-ml-py)"
    code = getattr(error, "value", 0)
    if code == _NOT_FOUND:
        return why_not_installed()
    return _PROBLEMS.get(code) or f"NVML answers: {error}"


def why_not_installed() -> str:
    build = installed_build()
    if build and build.hip:
        return "ROCm has no NVML (`rocm-smi` shows its cards)"
    if build and build.xpu:
        return "Intel's GPUs have no NVML (`xpu-smi` shows them)"
    return "no NVIDIA driver is installed (NVML was not found)"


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


def has_old_bindings() -> bool:
    """The package nvidia-ml-py3 overwrites NVIDIA's module with one from 2017."""
    return "pynvml" in sys.modules and not hasattr(sys.modules["pynvml"], "nvmlMemory_v2")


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
        count = _count(nvml)
    except Exception as error:
        return Reading(problem=_explain(error))
    cards = []
    for number in range(count):
        try:
            found = _cards_on(nvml, number)
        except Exception as error:
            cards.append(Card(number, f"unknown-{number}", "Unknown GPU", problem=_explain(error)))
        else:
            cards += [_read_card(nvml, handle, card, with_processes) for handle, card in found]
    return Reading(tuple(cards), None if cards else "NVML finds no GPU")


def _count(nvml: Any) -> int:
    try:
        return int(nvml.nvmlDeviceGetCount())
    except nvml.NVMLError_Uninitialized:  # someone else has called nvmlShutdown once too often
        _identify.cache_clear()
        nvml.nvmlInit()
        return int(nvml.nvmlDeviceGetCount())


@functools.cache
def _identify(nvml: Any, number: int) -> tuple[Any, Card]:
    handle = nvml.nvmlDeviceGetHandleByIndex(number)
    card = _named(nvml, handle, number)
    with contextlib.suppress(nvml.NVMLError, AttributeError):
        card = card._replace(capability=tuple(nvml.nvmlDeviceGetCudaComputeCapability(handle)))
    return handle, card


def _named(nvml: Any, handle: Any, number: int) -> Card:
    uuid, name = _text(nvml.nvmlDeviceGetUUID(handle)), "NVIDIA GPU"
    with contextlib.suppress(UnicodeDecodeError):  # WSL2's driver 555 gives garbage
        name = _text(nvml.nvmlDeviceGetName(handle))
    _numbers[bare(uuid)] = number
    return Card(number, uuid, name)


def _cards_on(nvml: Any, number: int) -> list[tuple[Any, Card]]:
    """The GPU, or its MIG instances. Those come and go, and answer where the GPU itself refuses."""
    handle, gpu = _identify(nvml, number)
    places, instances = 0, []
    with contextlib.suppress(nvml.NVMLError, AttributeError):
        if nvml.nvmlDeviceGetMigMode(handle)[0]:
            places = nvml.nvmlDeviceGetMaxMigDeviceCount(handle)
    for place in range(places):
        with contextlib.suppress(nvml.NVMLError):  # it is empty, or another container's
            instance = nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, place)
            found = _named(nvml, instance, number)
            name = f"{found.name}, device {place}"
            instances.append((instance, gpu._replace(uuid=found.uuid, name=name)))
    return instances or [(handle, gpu)]


def _read_card(nvml: Any, handle: Any, card: Card, with_processes: bool) -> Card:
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
    except (nvml.NVMLError_FunctionNotFound, AttributeError, TypeError):
        # An old driver or old bindings, which count the reserve as used; or gpustat's replacement.
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    reserve = getattr(memory, "reserved", None)
    return card._replace(total=memory.total, free=memory.free, driver=reserve)


def _with_processes(nvml: Any, handle: Any, card: Card) -> Card:
    computing, drawing = nvml.nvmlDeviceGetComputeRunningProcesses(handle), []
    with contextlib.suppress(nvml.NVMLError):
        drawing = nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
    if max(len(computing), len(drawing)) > 1:  # a list's first entry is sound
        version = _text(nvml.nvmlSystemGetDriverVersion())
        if _GARBLES_PROCESSES.match(version):
            return card._replace(problem=f"driver {version} garbles NVML's process list")
    return card._replace(
        processes={entry.pid: entry.usedGpuMemory for entry in drawing + computing},
        drawing=frozenset(entry.pid for entry in drawing),
        computing=frozenset(entry.pid for entry in computing),
    )
