"""Say once what cannot be seen on this machine."""

from typing import Any

from ..probes import nvml, pytorch
from ..probes.nvml import Reading


class Notices:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._nvml_problem: str | None = None
        self.said: str | None = None

    def at_load(self) -> None:
        if missing := pytorch.missing():
            self._say(f"{missing}, so there are no GPU tensors to see. Host RAM is still tracked.")
        elif not nvml.library_is_installed():
            build = pytorch.installed_build()
            self._nvml_problem = "ROCm has no NVML" if build and build.hip else nvml.NOT_INSTALLED
            self.say_any_news()

    def hear(self, reading: Reading) -> None:
        """May be called from any thread."""
        self._nvml_problem = reading.problem or next(
            (card.problem for card in reading.cards if card.free is None), None
        )

    def say_any_news(self, blind_spot: str | None = None) -> None:
        if self.said:
            return
        if blind_spot:
            self._say(f"{blind_spot}, so cells' GPU memory is unknown. Host RAM is still tracked.")
        elif self._nvml_problem:
            self._say(
                f"{self._nvml_problem}, so free memory and other processes are unknown. "
                "Tensors on any GPU, and host RAM, are still tracked."
            )

    def _say(self, notice: str) -> None:
        from ..views.document import Document, Text
        from . import output

        self.said = notice
        output.show(self._shell, Document([Text(f"gpumem: {notice}", "muted")]))
