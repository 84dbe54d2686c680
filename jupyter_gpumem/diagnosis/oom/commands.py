"""An error that a shell command printed, as `!python train.py` does."""

from dataclasses import replace

from ...error_text.explain import explain_text
from ...interpreter.source import Source
from ...pytorch import allocator
from ...results.diagnoses import Explanation
from ...results.fixes import Command, Fix, Wording
from ...units import size
from . import plans as course
from .plans import Course

_FULL_GPU = ("cuda_oom", "hip_oom", "driver_oom", "cublas_init", "cudnn_init", "gpu_oom")


def explain(
    printed: str, cell: Source, wording: Wording
) -> tuple[Explanation, list[Course]] | None:
    found = explain_text(printed, wording) if printed.strip() else None
    if found is None or found.family not in _FULL_GPU:
        return None
    held = allocator.total(allocator.counters()).reserved
    missing = found.facts.get("requested", 0) - found.facts.get("free", 0)
    if held < max(missing, found.facts.get("total", 0) / 20, 1):
        return found, []
    text = "Park this kernel's tensors in CPU RAM. They come back when a cell uses them."
    parking = course.of_commands(held, text, Fix((Command("park"),)), cell, wording)
    summary = f"Out of GPU memory: the command ran beside this kernel, which holds {size(held)}."
    return replace(found, summary=summary, advice=(text,), remedies=(parking.remedy,)), [parking]
