"""Check the set-up, without importing PyTorch or starting CUDA."""

from ..machine import nvml_thread
from ..results.diagnoses import Checkup
from ..results.fixes import Wording
from . import build, cards, settings


def check_up(wording: Wording) -> Checkup:
    reading = nvml_thread.read()
    return Checkup(
        (
            *build.check(reading),
            *cards.check_nvml(reading),
            *cards.check_mask(reading),
            *settings.check(),
            *cards.check_use(reading, wording),
        )
    )
