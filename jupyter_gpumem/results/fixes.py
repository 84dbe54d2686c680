"""A fix is data. Each front end words it in its own way."""

from pathlib import PurePath
from typing import NamedTuple, Protocol

Argument = str | int | PurePath  # A string that starts with two dashes is a flag.


class Command(NamedTuple):
    """One of our commands, and the variables or paths that it acts on."""

    verb: str
    targets: tuple[Argument, ...] = ()


CLEAN = Command("clean")
ENDS_THE_KERNEL = "which saves your variables and ends the kernel"


class Fix(NamedTuple):
    """Python statements, if any, and then our commands."""

    commands: tuple[Command, ...]
    statements: tuple[str, ...] = ()

    @property
    def is_one_line(self) -> bool:
        return len(self.commands) + len(self.statements) == 1


class Wording(Protocol):
    """How commands are written where the user is: as magics, Python calls or shell commands."""

    unit: str  # The user runs a "cell" or a "script".

    def mention(self, verb: str, *targets: Argument) -> str:
        """Write a command between backticks, for use in a sentence."""

    def in_a_sentence(self, fix: Fix) -> str:
        """Write each step of a fix between backticks, for use in a sentence."""

    def code(self, fix: Fix) -> str:
        """Write a fix as code that runs when it is pasted."""

    def after_a_release(self, restore: Command | None) -> str:
        """Say what happens next, and what to run. `restore` is None if nothing was kept."""
