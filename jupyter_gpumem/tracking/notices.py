"""Tell the user what cannot be measured on this machine. Only the first such thing is told."""

from ..machine import nvml, torch_build
from ..machine.nvml import Reading
from ..pytorch import allocator, private_api, runtime
from ..results.diagnoses import Notice

_NO_GPU_TENSORS = "{reason}, so only CPU RAM is tracked."
_TOO_OLD = (
    "PyTorch {version} is too old, so some commands may fail. Upgrade to 2.7 or later, "
    "or run `%gpumem doctor` for details."
)
_NO_COUNTERS = "{reason}, so the GPU memory of each cell is unknown. CPU RAM is still tracked."
_NO_SEARCH = (
    "{reason}, so `%gpumem why` and the commands that move tensors are off. "
    "Try `pip install --upgrade jupyter-gpumem`."
)
_NO_NVML = (
    "{reason}, so free GPU memory and other processes are unknown. "
    "Your tensors and CPU RAM are still tracked."
)


class Notices:
    """Finds the one notice of a session."""

    def __init__(self) -> None:
        self._nvml_problem: str | None = None
        self.given: str | None = None

    def at_start(self) -> Notice | None:
        """Check what can be known before PyTorch is imported."""
        reason = runtime.missing()
        if reason:
            return self._give(_NO_GPU_TENSORS.format(reason=reason))
        build = torch_build.installed_build()
        if build and build.is_before(torch_build.OLDEST):
            return self._give(_TOO_OLD.format(version=build.version))
        if nvml.library_is_installed():
            return None
        self._nvml_problem = nvml.why_not_installed()
        return self.news()

    def note(self, reading: Reading) -> None:
        """Remember why NVML could not read the free memory, if it could not."""
        self._nvml_problem = reading.problem
        for gpu in reading.cards:
            if gpu.free is None:
                self._nvml_problem = gpu.problem
                break

    def news(self) -> Notice | None:
        """Check what shows only once CUDA or NVML has started."""
        if self.given:
            return None
        for template, reason in (
            (_NO_COUNTERS, allocator.why_no_counters()),
            (_NO_SEARCH, private_api.problem()),
            (_NO_NVML, self._nvml_problem),
        ):
            if reason:
                return self._give(template.format(reason=reason))
        return None

    def _give(self, text: str) -> Notice:
        self.given = text
        return Notice(text)
