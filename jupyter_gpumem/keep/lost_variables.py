"""The variables that a keep loses, and the stand-ins that it keeps in their place."""

from collections.abc import Callable, Container
from typing import Any

from .losses import Kind, Loss
from .rescue import Rescue, rescues
from .writer import Writer


class LostVariables:
    """A changed value inside a module counts as a variable here, under its dotted name."""

    def __init__(self) -> None:
        self.losses: dict[str, Loss] = {}
        self.stand_ins: dict[str, tuple[str, Rescue]] = {}  # each with its lost variable
        self._values: dict[str, Any] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.losses

    def add(self, name: str, value: Any, loss: Loss) -> None:
        self.losses[name], self._values[name] = loss, value

    def of_kind(self, *kinds: Kind) -> list[str]:
        return [name for name, loss in self.losses.items() if loss.kind in kinds]

    def reasons(self, is_written: bool) -> dict[str, str]:
        """For each but the libraries' own values: why it is lost, and what is kept of it."""
        verb = "is" if is_written else "would be"
        sentences: dict[str, list[str]] = {}
        for name, loss in self.losses.items():
            if loss.kind is not Kind.SETTING:
                sentences[name] = [loss.reason]
        for name in self.of_kind(Kind.UNCHECKED):
            sentences[name].append(
                f"It {verb} written all the same, but may not come back as it is"
            )
        for stand_in, (name, rescue) in self.stand_ins.items():
            sentences[name].append(rescue.sentence(name, stand_in, verb))
        return {name: ". ".join(some) for name, some in sentences.items()}

    def rescue(self, new_writer: Callable[[], Writer], taken_names: Container[str]) -> Writer:
        """Returns a writer that has tried the stand-ins."""

        def can_be_pickled(value: Any) -> bool:
            trial = new_writer()
            trial.try_variable("", value)
            return not trial.lost

        writer = new_writer()
        for name, loss in self.losses.items():
            for rescue in rescues(self._values[name], loss, can_be_pickled):
                stand_in = f"{name.replace('.', '_')}_{rescue.suffix}"
                while stand_in in taken_names:
                    stand_in += "_"
                writer.try_variable(stand_in, rescue.value)
                if stand_in in writer.values:
                    self.stand_ins[stand_in] = name, rescue
        return writer
