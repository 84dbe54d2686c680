"""What `doctor` says."""

import sys

from ..display.document import Document, Text
from ..machine.mask import MASK, Mask
from ..machine.nvml import Card, Driver
from ..machine.torch_build import OLDEST, Build
from ..pytorch import allocator_settings
from ..results.accounts import DeviceAccount, Resident, label
from ..results.diagnoses import Checkup
from ..results.fixes import Wording
from ..units import counted, size


def checkup(result: Checkup, _: Wording) -> Document:
    blocks = []
    for finding in result.findings:
        line = f"{finding.level}: {finding.message}"
        blocks.append(Text(line, "plain" if finding.level == "ok" else "strong"))
    return Document(blocks)


# These are about the build of PyTorch.

LIMITATIONS_BEFORE = {
    (2, 10): "Before 2.10, `why` cannot name autograd graphs, and their tensors cannot be moved.",
    (2, 12, 1): "Before 2.12.1, `park` leaves sparse and quantised tensors on the GPU.",
}


def no_pytorch() -> str:
    return f"PyTorch is not installed for {sys.executable}."


def only_errors_are_explained(reason: str | None) -> str:
    return f"{reason}. `explain` can still read its errors."


def rocm_build(build: Build) -> str:
    return f"PyTorch {build.version} is a ROCm build."


def cpu_build(build: Build) -> str:
    return f"PyTorch {build.version} is a CPU build. To use a GPU, install a CUDA build."


def cuda_versions(build: Build, driver: Driver) -> str:
    return (
        f"PyTorch {build.version} is built for CUDA {build.cuda}, "
        f"and driver {driver.version} supports up to CUDA {_dotted(driver.cuda)}."
    )


def driver_is_too_old(build: Build, driver: Driver) -> str:
    return (
        f"{cuda_versions(build, driver)} The driver is too old. "
        f"Update it, or install a build of PyTorch for CUDA {driver.cuda[0]}."
    )


def unsupported_gpu(
    build: Build, gpu: Card, capability: tuple[int, int], supported: list[tuple[int, int]]
) -> str:
    age = "an older" if capability < max(supported) else "a newer"
    return (
        f"PyTorch {build.version} cannot run on {label(gpu.number)} ({gpu.name}). That GPU has "
        f"compute capability {_dotted(capability)}, and this build has kernels for "
        f"{', '.join(map(_dotted, supported))}. Install a build for {age} CUDA from pytorch.org."
    )


def pytorch_is_too_old(build: Build, limitations: list[str]) -> str:
    return (
        f"PyTorch {build.version} is too old. Upgrade to {_dotted(OLDEST)} or later. Until then, "
        f"cells are still measured, but any command may fail. {' '.join(limitations)}"
    )


def pytorch_is_supported(build: Build, limitations: list[str]) -> str:
    return f"PyTorch {build.version} is supported. {' '.join(limitations)}"


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


# These are about the GPUs.

OLD_PYNVML = (
    "Some figures are unknown, because an old `pynvml` (usually from nvidia-ml-py3) has replaced "
    "NVIDIA's. Uninstall that package, and run `pip install --force-reinstall nvidia-ml-py`."
)


def nvml_works(gpu_count: int) -> str:
    return f"The driver reports {counted(gpu_count, 'GPU')}."


def nvml_is_not_expected(reason: str) -> str:
    return f"Free memory and other processes are not shown: {reason}."


def nvml_failed(problem: str) -> str:
    return f"The GPUs cannot be read: {problem}."


def _mask(setting: str | None) -> str:
    if setting is None:
        return f"{MASK} is not set"
    return f"{MASK} is {setting!r}"


def mask_is_fine(setting: str | None, visible_count: int) -> str:
    return f"{_mask(setting)}, so CUDA sees {counted(visible_count, 'GPU')}."


def mask_was_set_too_late(setting: str | None) -> str:
    return (
        f"{_mask(setting)}, but that change came too late. CUDA had already chosen its GPUs. "
        "Restart, and set it before the first `torch.cuda` call."
    )


def mask_hides_every_gpu(setting: str | None) -> str:
    return f"{_mask(setting)}, which hides every GPU. To use a GPU, unset it and restart."


def mask_is_invalid(setting: str | None, visible: Mask, gpu_count: int) -> str:
    return (
        f"{_mask(setting)}, but {visible.invalid!r} is invalid or repeated. "
        f"CUDA sees {len(visible.cards)} of this machine's {counted(gpu_count, 'GPU')}. "
        "Remove that entry, and restart."
    )


def mask_is_ambiguous(setting: str | None) -> str:
    return (
        f"{_mask(setting)}. The GPUs are not all alike, so CUDA and `nvidia-smi` may number them "
        "differently. Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs."
    )


def stray_context(device: DeviceAccount, wording: Wording) -> str:
    return (
        f"This process has a CUDA context on {device.label} ({size(device.overhead)}), but no "
        f"tensors there. To get that memory back, restart and run {wording.mention('pick')} first."
    )


def orphan(process: Resident, wording: Wording) -> str:
    return (
        f"Process {process.pid} has ended, but its children still hold {size(process.bytes)} on "
        f"GPU {process.nvml_index}. Run {wording.mention('kill', process.pid)} to end them."
    )


# These are about the allocator's settings.

CACHING_IS_OFF = (
    "PYTORCH_NO_CUDA_MEMORY_CACHING is set, so PyTorch is slow and does not count its memory. "
    "Unless you are debugging, unset it and restart."
)


def allocator_runs_with(setting: str | None) -> str:
    if setting:
        return f"The allocator runs with {setting!r}."
    return "The allocator has its default settings."


def variable_is_too_new(build: Build) -> str:
    return (
        f"PyTorch {build.version} does not read {allocator_settings.GENERAL}. "
        f"Set {allocator_settings.CUDA} instead."
    )


def variable_is_overridden(ignored: str, used: str) -> str:
    return f"{ignored} is ignored, because {used} is set too. Put all the options in one of them."


def setting_is_not_in_force(variable: str, setting: str, in_force: str) -> str:
    return (
        f"{variable} is {setting!r}, but it was set too late, or a call has replaced it. "
        f"{allocator_runs_with(in_force)} Restart, and set the variable before `import torch`."
    )


def unknown_option(variable: str, option: str) -> str:
    return (
        f"{variable} has the unknown option {option!r}. "
        "Check its spelling, and write it as `option:value`."
    )


def invalid_value(variable: str, option: str, value: str) -> str:
    return f"{variable} gives {option} the invalid value {value!r}."


def value_is_too_small(variable: str, option: str, value: str, least: str) -> str:
    return f"{invalid_value(variable, option, value)} It must not be under {least}."


def async_backend(variable: str) -> str:
    return (
        f"{variable} chooses cudaMallocAsync, so `why` cannot work. "
        "If you need `why`, remove that option and restart."
    )


def segments_do_not_expand(variable: str) -> str:
    return (
        f"{variable} asks for expandable segments, but there are none. Either it was set too late, "
        "or this system does not support them. Restart, and set it before `import torch`."
    )
