"""A fix is data. Each front end words it in its own way."""

from pathlib import PurePath
from typing import NamedTuple, Protocol

Argument = str | int | PurePath  # A string that starts with two dashes is a flag.


class Command(NamedTuple):
    """One of our commands, and the variables or paths that it acts on."""

    verb: str
    targets: tuple[Argument, ...] = ()


CLEAN = Command("clean")
ENDS_THE_KERNEL = "which ends the kernel and brings your variables to the next"


class Fix(NamedTuple):
    """Python statements, if any, and then our commands."""

    commands: tuple[Command, ...]
    statements: tuple[str, ...] = ()

    @property
    def is_one_line(self) -> bool:
        return len(self.commands) + len(self.statements) == 1


class Wording(Protocol):
    """How commands are written where the user is: as magics, Python calls or shell commands."""

    unit: str  # what the user runs: a "cell" or a "script"

    def mention(self, verb: str, *targets: Argument) -> str:
        """A command for use in a sentence, between backticks."""

    def in_a_sentence(self, fix: Fix) -> str:
        """Each step between backticks."""

    def code(self, fix: Fix) -> str:
        """Code to run as it stands."""

    def after_a_release(self, restore: Command | None) -> str:
        """What the user will see, and what to run next. `restore` is None if nothing was kept."""
