"""Read whole GPUs and their processes from NVML, the library behind `nvidia-smi`.

These calls can hang, so kernels and servers make them through `nvml_thread`.
"""

import contextlib
import ctypes
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from .torch_build import installed_build

# These are keyed by NVML's error codes. Each is a clause that other messages build on.
_LIBRARY_NOT_FOUND = 12
_PROBLEMS = {
    4: "the NVIDIA driver gives no permission to read this GPU",
    9: "the NVIDIA driver is not loaded",
    15: "the NVIDIA driver reports that the GPU is lost (the machine may need a restart)",
    18: "the NVIDIA driver and its NVML library differ in version (a reboot usually fixes that)",
}
# Drivers from 535.43 to 535.85 return garbage after the first entry of a list of processes.
_GARBLING_DRIVERS = r"535\.(4[3-9]|[5-7]\d|8[0-5])\b"

_numbers_by_uuid: dict[str | None, int] = {}  # This has every GPU that has been read.


class Card(NamedTuple):
    """One GPU, or one MIG instance. What NVML could not tell is None, and `problem` says why."""

    number: int  # This is as in nvidia-smi, and CUDA's may differ. An instance has its GPU's.
    uuid: str
    name: str
    total: int | None = None
    free: int | None = None
    driver: int | None = None  # The driver reserves these bytes for itself.
    processes: dict[int, int | None] | None = None  # This has each process's bytes, by its pid.
    problem: str | None = None
    graphics_pids: frozenset[int] = frozenset()
    compute_pids: frozenset[int] = frozenset()
    capability: tuple[int, int] | None = None

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")

    @property
    def used(self) -> int:
        """The bytes that processes use, whether NVML lists those processes or not."""
        return (self.total or 0) - (self.free or 0) - (self.driver or 0)

    @property
    def listed_bytes(self) -> int:
        """The sum of the sizes in NVML's list of processes."""
        if self.processes is None:
            return 0
        return sum(size for size in self.processes.values() if size is not None)


class Reading(NamedTuple):
    """All GPUs at one moment."""

    cards: tuple[Card, ...] = ()
    problem: str | None = None

    @property
    def pids(self) -> set[int]:
        """The pids that NVML lists on any GPU."""
        pids: set[int] = set()
        for gpu in self.cards:
            if gpu.processes:
                pids.update(gpu.processes)
        return pids

    def card(self, uuid: str | None) -> Card | None:
        for gpu in self.cards:
            if _without_prefix(gpu.uuid) == _without_prefix(uuid):
                return gpu
        return None


class Driver(NamedTuple):
    version: str
    cuda: tuple[int, int]  # This is the newest CUDA that the driver can run.


class _Device(NamedTuple):
    """NVML's handle for a GPU or a MIG instance, and the facts about it that never change."""

    handle: Any
    gpu: Card


def _without_prefix(uuid: str | None) -> str | None:
    """Drop NVML's "GPU-" or "MIG-", because CUDA does not say which of the two a device is."""
    if uuid is None:
        return None
    return uuid.partition("-")[2]


def number_of(uuid: str | None) -> int | None:
    """Return NVML's number for a GPU from earlier readings, without calling NVML."""
    return _numbers_by_uuid.get(_without_prefix(uuid))


def library_is_installed() -> bool:
    """Whether NVML is installed. This does not start it."""
    if sys.platform == "win32":
        current = Path(os.getenv("WINDIR", ""), "System32", "nvml.dll")
        legacy = Path(os.getenv("PROGRAMFILES", ""), "NVIDIA Corporation", "NVSMI", "nvml.dll")
        return current.exists() or legacy.exists()
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def why_not_installed() -> str:
    build = installed_build()
    if build and build.hip:
        return "only NVIDIA GPUs can be read as a whole (for AMD GPUs, run `rocm-smi`)"
    if build and build.xpu:
        return "only NVIDIA GPUs can be read as a whole (for Intel GPUs, run `xpu-smi`)"
    return "no NVIDIA driver is installed (NVML was not found)"


def has_old_bindings() -> bool:
    """Whether the package nvidia-ml-py3 has overwritten NVIDIA's `pynvml` with one from 2017."""
    return "pynvml" in sys.modules and not hasattr(sys.modules["pynvml"], "nvmlMemory_v2")


def driver() -> Driver | None:
    try:
        nvml = _library()
        cuda = nvml.nvmlSystemGetCudaDriverVersion()
        return Driver(_text(nvml.nvmlSystemGetDriverVersion()), (cuda // 1000, cuda % 1000 // 10))
    except Exception:  # Not all of pynvml's errors are NVMLErrors.
        return None


def read(with_processes: bool = True) -> Reading:
    """Read every GPU. This never raises: a failure is recorded as a `problem`."""
    try:
        nvml = _library()
        count = _count(nvml)
    except Exception as error:
        return Reading(problem=_explain(error))
    gpus = []
    for number in range(count):
        try:
            devices = _devices_on(nvml, number)
        except Exception as error:
            gpus.append(Card(number, f"unknown-{number}", "Unknown GPU", problem=_explain(error)))
            continue
        for device in devices:
            gpus.append(_read_device(nvml, device, with_processes))
    if not gpus:
        return Reading(problem="the NVIDIA driver finds no GPU")
    return Reading(tuple(gpus))


@functools.cache
def _library() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _explain(error: Exception) -> str:
    if isinstance(error, ImportError):
        return "the package nvidia-ml-py is missing (run `pip install nvidia-ml-py`)"
    code = getattr(error, "value", 0)
    if code == _LIBRARY_NOT_FOUND:
        return why_not_installed()
    return _PROBLEMS.get(code, f"the NVIDIA driver reports an error ({error})")


def _text(value: str | bytes) -> str:
    if isinstance(value, bytes):
        return value.decode()
    return value


def _count(nvml: Any) -> int:
    try:
        return int(nvml.nvmlDeviceGetCount())
    except nvml.NVMLError_Uninitialized:  # Other code has called `nvmlShutdown` once too often.
        _whole_gpu.cache_clear()
        nvml.nvmlInit()
        return int(nvml.nvmlDeviceGetCount())


@functools.cache
def _whole_gpu(nvml: Any, number: int) -> _Device:
    handle = nvml.nvmlDeviceGetHandleByIndex(number)
    gpu = _identify(nvml, handle, number)
    with contextlib.suppress(nvml.NVMLError, AttributeError):
        gpu = gpu._replace(capability=tuple(nvml.nvmlDeviceGetCudaComputeCapability(handle)))
    return _Device(handle, gpu)


def _identify(nvml: Any, handle: Any, number: int) -> Card:
    uuid = _text(nvml.nvmlDeviceGetUUID(handle))
    try:
        name = _text(nvml.nvmlDeviceGetName(handle))
    except UnicodeDecodeError:  # On WSL2, driver 555 returns garbage.
        name = "NVIDIA GPU"
    _numbers_by_uuid[_without_prefix(uuid)] = number
    return Card(number, uuid, name)


def _devices_on(nvml: Any, number: int) -> list[_Device]:
    """Return a GPU's MIG instances, or the GPU itself if it has none.

    Instances are not cached, because they come and go. They answer where the GPU itself refuses.
    """
    whole = _whole_gpu(nvml, number)
    slots = 0
    with contextlib.suppress(nvml.NVMLError, AttributeError):
        if nvml.nvmlDeviceGetMigMode(whole.handle)[0]:
            slots = nvml.nvmlDeviceGetMaxMigDeviceCount(whole.handle)
    instances = []
    for slot in range(slots):
        with contextlib.suppress(nvml.NVMLError):  # The slot is empty, or in another container.
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(whole.handle, slot)
            instance = _identify(nvml, handle, number)
            name = f"{instance.name}, device {slot}"
            instances.append(_Device(handle, whole.gpu._replace(uuid=instance.uuid, name=name)))
    if instances:
        return instances
    return [whole]


def _read_device(nvml: Any, device: _Device, with_processes: bool) -> Card:
    """Read the memory and the processes. Either may fail alone, and the first problem is kept."""
    handle, gpu = device
    try:
        gpu = _with_memory(nvml, handle, gpu)
    except Exception as error:
        gpu = gpu._replace(problem=_explain(error))
    if with_processes:
        try:
            gpu = _with_processes(nvml, handle, gpu)
        except Exception as error:
            if gpu.problem is None:
                gpu = gpu._replace(problem=_explain(error))
    return gpu


def _with_memory(nvml: Any, handle: Any, gpu: Card) -> Card:
    try:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)
    except (nvml.NVMLError_FunctionNotFound, AttributeError, TypeError):
        # Old drivers, old bindings and gpustat's replacement for this function have only the
        # first version, which counts the driver's reserve as used.
        memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    reserve = getattr(memory, "reserved", None)
    return gpu._replace(total=memory.total, free=memory.free, driver=reserve)


def _with_processes(nvml: Any, handle: Any, gpu: Card) -> Card:
    compute = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
    try:
        graphics = nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)
    except nvml.NVMLError:
        graphics = []
    if len(compute) > 1 or len(graphics) > 1:
        version = _text(nvml.nvmlSystemGetDriverVersion())
        if re.match(_GARBLING_DRIVERS, version):
            problem = f"driver {version} garbles the list of processes (535.86 fixes that)"
            return gpu._replace(problem=problem)
    return gpu._replace(
        processes={entry.pid: entry.usedGpuMemory for entry in graphics + compute},
        graphics_pids=frozenset(entry.pid for entry in graphics),
        compute_pids=frozenset(entry.pid for entry in compute),
    )
