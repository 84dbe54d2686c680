"""The subcommands and their flags, shared by the magic and the terminal."""

import argparse
import difflib
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from ..errors import GpumemError

MAGIC, TERMINAL = "%gpumem", "gpumem"

Arguments = dict[str, dict[str, Any]]  # for `add_argument`
_FLAG = {"action": "store_true"}
_DRY_RUN: Arguments = {"--dry-run": _FLAG}
_NAMES: Arguments = {"names": {"nargs": "+", "metavar": "NAME"}, **_DRY_RUN}
_BOTH = (MAGIC, TERMINAL)


class Subcommand(NamedTuple):
    """One row of the help."""

    name: str
    summary: str
    arguments: Arguments
    programs: tuple[str, ...] = (MAGIC,)


def _optional(name: str, metavar: str, **options: Any) -> Arguments:
    return {name: {"nargs": "?", "metavar": metavar, **options}}


_ACCOUNT = "Where each card's memory is"
SUBCOMMANDS = (
    Subcommand("cells", "Changes and peaks by cell", {}),
    Subcommand(
        "why", "What holds the memory, since which cell, and the fix", _optional("name", "NAME")
    ),
    Subcommand("clean", "Drop what none of your variables holds, and empty the cache", _DRY_RUN),
    Subcommand("detach", "Keep these values and drop their autograd graphs", _NAMES),
    Subcommand("compact", "Copy these out of the large storages or segments that they pin", _NAMES),
    Subcommand("offload", "Move every tensor under these names to the CPU", _NAMES),
    Subcommand("free", "Delete these variables and their hidden references", _NAMES),
    Subcommand("park", "Move all tensors off the cards, until resume", _DRY_RUN),
    Subcommand(
        "resume",
        "Bring back what park or offload moved",
        {"names": {"nargs": "*", "metavar": "NAME"}, **_DRY_RUN},
    ),
    Subcommand(
        "release",
        "End this kernel's process and its workers",
        {**_DRY_RUN, "--keep": _FLAG, "--force": _FLAG},
    ),
    Subcommand(
        "restore",
        "Read back the variables that release --keep wrote to disk",
        {**_optional("path", "PATH"), **_DRY_RUN, "--list": _FLAG, "--replace": _FLAG},
    ),
    Subcommand("processes", "Who is on the cards", {}, _BOTH),
    Subcommand(
        "kill",
        "End a GPU process of yours, or what keeps an orphan",
        {"pid": {"type": int, "metavar": "PID"}, **_DRY_RUN},
        _BOTH,
    ),
    Subcommand(
        "explain",
        "The cause of the last GPU error, or of one in a log or notebook",
        _optional("file", "FILE"),
    ),
    Subcommand(
        "explain",
        "The cause of the error in a file or on standard input",
        _optional("file", "FILE"),
        (TERMINAL,),
    ),
    Subcommand(
        "fix",
        "Carry out the last diagnosis's first remedy, or its Nth",
        {**_optional("number", "N", type=int), **_DRY_RUN},
    ),
    Subcommand("doctor", "Check the set-up", {}, _BOTH),
    Subcommand(
        "pick",
        "Choose the N freest cards, before CUDA starts",
        _optional("count", "N", type=int),
        _BOTH,
    ),
    Subcommand("widget", "A live view with buttons, for front ends without the sidebar", {}),
    Subcommand("quiet", "No footers; with all, no warnings either", _optional("level", "all|off")),
    Subcommand(
        "run",
        "Run a script, or with -m a module, as python would, and explain its peak",
        {
            **dict.fromkeys(("--lines", "--layers", "-m"), _FLAG),
            "script": {"metavar": "SCRIPT"},
            "arguments": {"nargs": "*", "metavar": "ARG", "default": []},
        },
        (TERMINAL,),
    ),
    Subcommand(
        "autoload",
        "Load the extension in every kernel of this environment",
        _optional("state", "on|off"),
        (TERMINAL,),
    ),
)


class UsageProblem(GpumemError):
    """The words cannot be parsed."""


class HelpWanted(Exception):
    """Its message is the help."""


class Request(NamedTuple):
    """A parsed command line."""

    name: str  # of the function in `api`
    arguments: dict[str, Any]
    as_json: bool


class Parser(argparse.ArgumentParser):
    """Raises where argparse would print and exit, which would end a kernel's cell as a crash."""

    def __init__(self, arguments: Arguments, **options: Any) -> None:
        super().__init__(add_help=False, allow_abbrev=False, **options)
        self._flags = ["--json", *(name for name in arguments if name.startswith("-"))]
        for name, settings in arguments.items():
            self.add_argument(name, **settings)
        self.add_argument("--json", action="store_true")

    @property
    def synopsis(self) -> str:
        return " ".join(self.format_usage().split()).removeprefix("usage: ")

    def error(self, message: str) -> NoReturn:
        raise UsageProblem(f"{message}\nusage: {self.synopsis}")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._subparsers is not None:
            return super().parse_known_args(args, namespace)
        if "-h" in args or "--help" in args:
            raise HelpWanted(f"usage: {self.synopsis}\n{self.description}.")
        for word in args:
            if _is_flag(word) and word not in self._flags:
                self.error(f"unknown flag {word!r}.{_nearest(word, self._flags)}")
        found, extra = super().parse_known_args(args, namespace)
        if extra:
            self.error(f"unrecognized arguments: {' '.join(extra)}")
        return found, extra


def _is_flag(word: str) -> bool:
    return word.startswith("-") and word != "-" and not word[1:].isdigit()


def _nearest(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, known, 1, cutoff=0.5)
    return f" Did you mean {close[0]}?" if close else ""


def _parsers(program: str) -> tuple[Parser, dict[str, Parser]]:
    top = Parser({}, prog=program)
    subparsers = top.add_subparsers(dest="subcommand", prog=program, parser_class=Parser)
    # The empty name is the command by itself.
    subparsers.add_parser("", prog=program, description=_ACCOUNT, arguments={})
    for each in SUBCOMMANDS:
        if program in each.programs:
            subparsers.add_parser(each.name, description=each.summary, arguments=each.arguments)
    return top, subparsers.choices


def overview(program: str) -> str:
    _, parsers = _parsers(program)
    rows = {each.synopsis.replace(" [--json]", ""): each.description for each in parsers.values()}
    width = max(len(synopsis) for synopsis in rows)
    lines = [f"{synopsis:{width}}  {summary}" for synopsis, summary in rows.items()]
    return "\n".join([*lines, "", "Every command takes --json, and then prints one JSON object."])


def parse(program: str, words: Sequence[str]) -> Request:
    """Flags may stand anywhere, since none takes a value."""
    flags = [word for word in words if _is_flag(word)]
    name, *positionals = [word for word in words if not _is_flag(word)] or [""]
    if name == "help" or (not name and {"-h", "--help"} & set(flags)):
        raise HelpWanted(overview(program))
    top, parsers = _parsers(program)
    if name not in parsers:
        if any(each.name == name for each in SUBCOMMANDS):
            other = "gpumem, in a terminal" if program == MAGIC else "%gpumem, in a notebook"
            raise UsageProblem(f"{name} is a command of {other}.")
        names = [each for each in parsers if each]
        usage = f"usage: {program} [{'|'.join(names)}]"
        raise UsageProblem(f"unknown command {name!r}.{_nearest(name, names)}\n{usage}")
    found = vars(top.parse_args([name, *positionals, *flags]))
    name, as_json = found.pop("subcommand") or "account", found.pop("json")
    return Request(name, {key: value for key, value in found.items() if value is not None}, as_json)
