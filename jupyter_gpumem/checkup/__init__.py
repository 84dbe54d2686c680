"""Check the set-up, without importing PyTorch or starting CUDA."""

from ..machine import nvml_thread
from ..results.diagnoses import Checkup
from ..results.fixes import Wording
from . import build, gpus, settings


def check_up(wording: Wording) -> Checkup:
    reading = nvml_thread.read()
    findings = (
        *build.check(reading),
        *gpus.check_nvml(reading),
        *gpus.check_visible_gpus(reading),
        *settings.check(),
        *gpus.check_for_waste(reading, wording),
    )
    return Checkup(findings)
