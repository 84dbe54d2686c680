"""What cannot be seen on this machine. The first such thing is said once."""

from ..machine import nvml, torch_build
from ..machine.nvml import Reading
from ..pytorch import allocator, runtime
from ..results.diagnoses import Notice


class Notices:
    """Each method returns a notice to show, unless one has been given."""

    def __init__(self) -> None:
        self._nvml_problem: str | None = None
        self.given: str | None = None

    def at_start(self) -> Notice | None:
        if missing := runtime.missing():
            return self._give(
                f"{missing}, so there are no GPU tensors to see. Host RAM is still tracked."
            )
        build = torch_build.installed_build()
        if build and build.is_before(torch_build.OLDEST):
            return self._give(
                f"PyTorch {build.version} is older than 2.7, the first that is supported: "
                "`%gpumem doctor` says what is lost."
            )
        if nvml.library_is_installed():
            return None
        self._nvml_problem = nvml.why_not_installed()
        return self.news()

    def note(self, reading: Reading) -> None:
        problems = [card.problem for card in reading.cards if card.free is None]
        self._nvml_problem = reading.problem or (problems[0] if problems else None)

    def news(self) -> Notice | None:
        if self.given:
            return None
        if reason := allocator.why_no_counters():
            return self._give(
                f"{reason}, so cells' GPU memory is unknown. Host RAM is still tracked."
            )
        if self._nvml_problem:
            return self._give(
                f"{self._nvml_problem}, so free memory and other processes are unknown. "
                "Tensors on any GPU, and host RAM, are still tracked."
            )
        return None

    def _give(self, text: str) -> Notice:
        self.given = text
        return Notice(text)
