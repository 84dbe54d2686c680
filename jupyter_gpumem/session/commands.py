"""The table of commands. The parsers, the help and the wording of commands all come from it."""

from typing import Any, NamedTuple

MAGIC = "%gpumem"
TERMINAL = "gpumem"

Arguments = dict[str, dict[str, Any]]  # Each name has the options of its `add_argument`.


class Subcommand(NamedTuple):
    """The empty name stands for the program by itself."""

    name: str
    summary: str
    arguments: Arguments
    programs: tuple[str, ...] = (MAGIC,)


def flags(*names: str) -> Arguments:
    return {name: {"action": "store_true"} for name in names}


def _optional(name: str, metavar: str, **options: Any) -> Arguments:
    return {name: {"nargs": "?", "metavar": metavar, **options}}


_BOTH = (MAGIC, TERMINAL)
_DRY_RUN = flags("--dry-run")
_NAMES = {"names": {"nargs": "+", "metavar": "NAME"}} | _DRY_RUN

SUBCOMMANDS = (
    Subcommand("", "Where each GPU's memory is", {}, _BOTH),
    Subcommand("cells", "Changes and peaks by cell", {}),
    Subcommand(
        "why", "What holds the memory, since which cell, and the fix", _optional("name", "NAME")
    ),
    Subcommand("clean", "Free what none of your variables holds, and empty the cache", _DRY_RUN),
    Subcommand("detach", "Keep these values and drop their autograd graphs", _NAMES),
    Subcommand("compact", "Copy small tensors out of the larger memory that they hold", _NAMES),
    Subcommand("offload", "Move every tensor under these names to the CPU", _NAMES),
    Subcommand("free", "Delete these variables and their hidden references", _NAMES),
    Subcommand("park", "Move all tensors off the GPU until they are needed", _DRY_RUN),
    Subcommand(
        "resume",
        "Bring back what was parked, offloaded or spilled",
        {"names": {"nargs": "*", "metavar": "NAME"}} | _DRY_RUN,
    ),
    Subcommand(
        "release",
        "End this kernel and its workers; with --keep, save the variables first",
        flags("--dry-run", "--keep", "--force"),
    ),
    Subcommand(
        "restore",
        "Read back the variables that release --keep wrote to disk",
        _optional("path", "PATH") | flags("--dry-run", "--list", "--replace"),
    ),
    Subcommand("processes", "Who is on the GPUs", {}, _BOTH),
    Subcommand(
        "kill",
        "End a GPU process of yours, or the children that keep a dead one's memory",
        {"pid": {"type": int, "metavar": "PID"}} | _DRY_RUN,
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
        "Carry out the first fix offered for the last error, or the Nth",
        _optional("number", "N", type=int) | _DRY_RUN,
    ),
    Subcommand("doctor", "Check the set-up", {}, _BOTH),
    Subcommand(
        "pick",
        "Choose the N freest GPUs, before CUDA starts",
        _optional("count", "N", type=int),
        _BOTH,
    ),
    Subcommand("widget", "A live view with buttons, for front ends without the sidebar", {}),
    Subcommand("quiet", "No footers; with all, no warnings either", _optional("level", "all|off")),
    Subcommand(
        "run",
        "Run a script, or with -m a module, as python would, and explain its peak",
        {
            **flags("--lines", "--layers", "--spill", "-m"),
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


def of(program: str) -> dict[str, Subcommand]:
    """The subcommands of `MAGIC` or of `TERMINAL`, by name."""
    return {command.name: command for command in SUBCOMMANDS if program in command.programs}
