"""Parse the words of a command, for the magic and for the terminal."""

import argparse
import difflib
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from ..errors import GpumemError
from ..session import commands
from ..session.commands import Arguments, Subcommand

_HELP_FLAGS = {"-h", "--help"}


class UsageProblem(GpumemError):
    """The words cannot be parsed."""


class HelpWanted(Exception):
    """Its message is the help."""


class Request(NamedTuple):
    """A parsed command line. `name` is that of the function in `api`."""

    name: str
    arguments: dict[str, Any]
    as_json: bool


class Parser(argparse.ArgumentParser):
    """It raises where argparse would print and exit, which would look like a crash in a cell."""

    def __init__(self, program: str, summary: str, arguments: Arguments) -> None:
        super().__init__(program, description=summary, add_help=False, allow_abbrev=False)
        arguments = arguments | commands.flags("--json")
        self._flags = [name for name in arguments if _is_flag(name)]
        for name, settings in arguments.items():
            self.add_argument(name, **settings)

    @property
    def synopsis(self) -> str:
        return " ".join(self.format_usage().split()).removeprefix("usage: ")

    def error(self, message: str) -> NoReturn:
        raise UsageProblem(f"{message}\nusage: {self.synopsis}")

    def read(self, words: Sequence[str]) -> dict[str, Any]:
        if _HELP_FLAGS.intersection(words):
            raise HelpWanted(f"usage: {self.synopsis}\n{self.description}.")
        for word in words:
            if _is_flag(word) and word not in self._flags:
                self.error(f"unknown flag {word!r}.{_suggestion(word, self._flags)}")
        return vars(self.parse_args(words))


def overview(program: str) -> str:
    """The help: one line for each subcommand."""
    summaries = {}
    for command in commands.of(program).values():
        synopsis = _parser_for(program, command).synopsis.replace(" [--json]", "")
        summaries[synopsis] = command.summary
    width = max(len(synopsis) for synopsis in summaries)
    lines = [f"{synopsis:{width}}  {summary}" for synopsis, summary in summaries.items()]
    return "\n".join([*lines, "", "Every command takes --json, and then prints one JSON object."])


def parse(program: str, words: Sequence[str]) -> Request:
    """Flags may stand anywhere, since none takes a value."""
    flags = [word for word in words if _is_flag(word)]
    name, *positionals = [word for word in words if not _is_flag(word)] or [""]
    if name == "help" or (not name and _HELP_FLAGS.intersection(flags)):
        raise HelpWanted(overview(program))
    parser = _parser_for(program, _subcommand(program, name))
    values = parser.read([*positionals, *flags])
    as_json = values.pop("json")
    given = {key: value for key, value in values.items() if value is not None}
    return Request(name or "account", given, as_json)


def _subcommand(program: str, name: str) -> Subcommand:
    known = commands.of(program)
    if name in known:
        return known[name]
    if name in commands.of(commands.TERMINAL):
        raise UsageProblem(f"{name} is a command of gpumem, in a terminal.")
    if name in commands.of(commands.MAGIC):
        raise UsageProblem(f"{name} is a command of %gpumem, in a notebook.")
    names = list(filter(None, known))
    usage = f"usage: {program} [{'|'.join(names)}]"
    raise UsageProblem(f"unknown command {name!r}.{_suggestion(name, names)}\n{usage}")


def _parser_for(program: str, command: Subcommand) -> Parser:
    return Parser(f"{program} {command.name}".strip(), command.summary, command.arguments)


def _is_flag(word: str) -> bool:
    """A lone dash stands for standard input, and `-1` is a number."""
    return word.startswith("-") and word != "-" and not word[1:].isdigit()


def _suggestion(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, known, 1, cutoff=0.5)
    return f" Did you mean {close[0]}?" if close else ""
