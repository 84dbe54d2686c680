"""Each make of GPU has its own settings and tools. Advice names them as `$visible` and so on."""

import re

from ..results.fixes import Wording
from .family import squeeze

Vendor = dict[str, str]

_NVIDIA: Vendor = {
    "allocator": "PYTORCH_CUDA_ALLOC_CONF",
    "visible": "CUDA_VISIBLE_DEVICES",
    "blocking": "CUDA_LAUNCH_BLOCKING=1",
    "module": "torch.cuda",
    "runtime": "CUDA",
    "fit_batch": "`jupyter_gpumem.fit_batch`",
}
# `processes` and `pick` ask NVML, which these do not have.
_AMD = _NVIDIA | {
    "allocator": "PYTORCH_HIP_ALLOC_CONF",
    "visible": "HIP_VISIBLE_DEVICES",
    "blocking": "AMD_SERIALIZE_KERNEL=3",
    "runtime": "ROCm",
    "processes": "`rocm-smi --showpids`",
    "pick": "`HIP_VISIBLE_DEVICES`",
}
_INTEL = _NVIDIA | {
    "allocator": "PYTORCH_ALLOC_CONF",
    "visible": "ZE_AFFINITY_MASK",
    "module": "torch.xpu",
    "runtime": "the XPU",
    "processes": "`xpu-smi ps`",
    "pick": "`ZE_AFFINITY_MASK`",
    "why": "`torch.xpu.memory_allocated()`",
    "fit_batch": "a few tries, halving it each time",
}

_IS_AMD = squeeze(r"hip (?:out of memory|error|gpus)|pytorch_hip_alloc|hipmalloc")
_IS_INTEL = squeeze(r"xpu out of memory|ur_result_error|level_zero")


def of(text: str) -> Vendor:
    """From the squeezed text around an error."""
    if _IS_INTEL.search(text):
        return _INTEL
    return _AMD if _IS_AMD.search(text) else _NVIDIA


def worded(text: str, vendor: Vendor, wording: Wording) -> str:
    """Any other `$name` is one of our commands."""
    vendor = vendor | {"keep": wording.mention("release", "--keep")}
    return re.sub(r"\$(\w+)", lambda name: vendor.get(name[1]) or wording.mention(name[1]), text)
