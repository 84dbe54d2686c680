"""The subcommands and their flags, shared by the magic and the terminal."""

import argparse
import difflib
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from .errors import GpumemError
from .views.document import Document


class Command(NamedTuple):
    name: str
    summary: str
    view: str  # module.function, under `views`
    arguments: dict[str, dict[str, Any]]
    in_kernel: bool = True
    in_terminal: bool = False


_DRY_RUN = {"--dry-run": {"action": "store_true"}}
_NAMES = {"names": {"nargs": "+", "metavar": "NAME"}, **_DRY_RUN}


def _optional(name: str, **options: Any) -> dict[str, dict[str, Any]]:
    return {name: {"nargs": "?", **options}}


COMMANDS = (
    Command("", "Where each card's memory is", "cards.account", {}, in_terminal=True),
    Command("cells", "Changes and peaks by cell", "cells.history", {}),
    Command(
        "why",
        "What holds the memory, since which cell, and the fix",
        "holders.why",
        _optional("name", metavar="NAME"),
    ),
    Command(
        "clean",
        "Drop what none of your variables holds, and empty the cache",
        "holders.reclaimed",
        _DRY_RUN,
    ),
    Command(
        "detach", "Keep these values and drop their autograd graphs", "holders.reclaimed", _NAMES
    ),
    Command(
        "compact",
        "Copy these out of the large storages or segments that they pin",
        "holders.reclaimed",
        _NAMES,
    ),
    Command(
        "offload", "Move every tensor under these names to the CPU", "holders.reclaimed", _NAMES
    ),
    Command(
        "free", "Delete these variables and their hidden references", "holders.reclaimed", _NAMES
    ),
    Command(
        "release", "End this kernel's process and all that it started", "cards.release", _DRY_RUN
    ),
    Command("processes", "Who is on the cards", "cards.processes", {}, in_terminal=True),
    Command(
        "kill",
        "End a GPU process of yours, or what keeps an orphan",
        "cards.killed",
        {"pid": {"type": int, "metavar": "PID"}, **_DRY_RUN},
        in_terminal=True,
    ),
    Command(
        "explain",
        "The cause of the last GPU error; as %%gpumem, of a pasted one",
        "findings.explanation",
        {},
    ),
    Command(
        "explain",
        "The cause of the error in a file or on standard input",
        "findings.explanation",
        _optional("file", metavar="FILE"),
        in_kernel=False,
        in_terminal=True,
    ),
    Command("doctor", "Check the set-up", "findings.checkup", {}, in_terminal=True),
    Command(
        "pick",
        "Choose the N freest cards, before CUDA starts",
        "cards.picked",
        _optional("count", type=int, metavar="N"),
        in_terminal=True,
    ),
    Command("widget", "A live view with buttons, for front ends without the sidebar", "", {}),
    Command(
        "quiet",
        "No footers; with all, no warnings either",
        "",
        _optional("level", metavar="all|off"),
    ),
    Command(
        "autoload",
        "Load the extension in every kernel of this environment",
        "cards.autoload",
        _optional("state", metavar="on|off"),
        in_kernel=False,
        in_terminal=True,
    ),
)


class UsageProblem(GpumemError):
    pass


class HelpWanted(Exception):
    """Its message is the help."""


class Request(NamedTuple):
    command: Command
    arguments: dict[str, Any]
    as_json: bool

    def document(self, result: object) -> Document:
        module, function = self.command.view.split(".")
        view = getattr(importlib.import_module(f".views.{module}", __package__), function)
        document: Document = view(result)
        return document


class Parser(argparse.ArgumentParser):
    """Raises where argparse would exit, and suggests the nearest flag."""

    def __init__(self, prog: str, summary: str, arguments: dict[str, dict[str, Any]]) -> None:
        super().__init__(prog, add_help=False, allow_abbrev=False)
        self._summary = summary
        self._flags = [name for name in arguments if name.startswith("-")] + ["--json"]
        for name, options in arguments.items():
            self.add_argument(name, **options)
        self.add_argument("--json", action="store_true")

    @property
    def synopsis(self) -> str:
        formatter = argparse.HelpFormatter(self.prog, width=200)
        formatter.add_usage(None, self._actions, [], prefix="")
        return formatter.format_help().strip()

    def error(self, message: str) -> NoReturn:
        raise UsageProblem(f"{message}\nusage: {self.synopsis}")

    def read(self, words: Sequence[str]) -> dict[str, Any]:
        if "-h" in words or "--help" in words:
            raise HelpWanted(f"usage: {self.synopsis}\n{self._summary}.")
        for word in words:
            if word.startswith("-") and word not in (*self._flags, "-") and not word[1:].isdigit():
                self.error(f"unknown flag {word!r}.{nearest(word, self._flags)}")
        found = vars(self.parse_intermixed_args(words))
        return {name: value for name, value in found.items() if value is not None}


def nearest(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, known, 1, cutoff=0.5)
    return f" Did you mean {close[0]}?" if close else ""


def _parser(prog: str, command: Command) -> Parser:
    return Parser(f"{prog} {command.name}".strip(), command.summary, command.arguments)


def available(prog: str) -> list[Command]:
    return [c for c in COMMANDS if (c.in_kernel if prog.startswith("%") else c.in_terminal)]


def overview(prog: str) -> str:
    synopses = [_parser(prog, c).synopsis.replace(" [--json]", "") for c in available(prog)]
    width = max(map(len, synopses))
    lines = [f"{s:{width}}  {c.summary}" for s, c in zip(synopses, available(prog), strict=True)]
    return "\n".join([*lines, "", "Every command takes --json, and then prints one JSON object."])


def parse(prog: str, words: Sequence[str]) -> Request:
    commands = {command.name: command for command in available(prog)}
    name = next((word for word in words if not word.startswith("-")), "")
    if name == "help" or (not name and {"-h", "--help"} & set(words)):
        raise HelpWanted(overview(prog))
    if name not in commands:
        if any(command.name == name for command in COMMANDS):
            other = "gpumem, in a terminal" if prog.startswith("%") else "%gpumem, in a notebook"
            raise UsageProblem(f"{name} is a command of {other}.")
        choices = "|".join(filter(None, commands))
        hint = nearest(name, list(commands))
        raise UsageProblem(f"unknown command {name!r}.{hint}\nusage: {prog} [{choices}]")
    rest = list(words)
    if name:
        rest.remove(name)
    arguments = _parser(prog, commands[name]).read(rest)
    return Request(commands[name], arguments, arguments.pop("json"))
