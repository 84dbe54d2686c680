"""`gpumem run`: run a script as `python` would, in this process, and report on standard error."""

import atexit
import builtins
import importlib
import io
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any, NamedTuple, TextIO

from ..errors import GpumemError
from ..interpreter import frames
from ..session import commands
from ..session.block import Block
from ..session.frontend import Detail
from ..session.script import Script
from ..session.session import Session
from . import parsing

# Its function for `python -m` is private, but as old as that flag.
_RUNPY: Any = runpy
_NEEDED_AT_THE_END = (
    "diagnosis.diagnoser",
    "diagnosis.messages",
    "peak.messages",
    "warnings.messages",
)


class Program(NamedTuple):
    """The user's program, and what to report of it."""

    target: str  # This is a path, or the name of a module.
    is_module: bool
    arguments: list[str]
    detail: Detail
    as_json: bool


def parse(words: Sequence[str]) -> Program:
    """Our flags come before the script. All that follows the script is its own."""
    flags = []
    rest = list(words)
    while rest and rest[0].startswith("-"):
        flag = rest.pop(0)
        if flag.startswith("-m") and flag != "-m":
            # Python accepts `-mpackage` too.
            rest.insert(0, flag[2:])
            flags.append("-m")
        elif flag != "--":
            flags.append(flag)
    request = parsing.parse(commands.TERMINAL, ["run", *flags, *rest[:1]])
    target = request.arguments["script"]
    is_module = request.arguments["m"]
    if not is_module and not os.access(target, os.R_OK):
        cause = "Permission denied" if os.path.exists(target) else "No such file"
        raise GpumemError(f"Cannot run {target}: {cause}.")
    detail = Detail(request.arguments["lines"], request.arguments["layers"])
    return Program(target, is_module, rest[1:], detail, request.as_json)


def run(program: Program) -> None:
    """What ends the script is raised again, so the interpreter chooses the exit status."""
    _import_what_the_report_needs()
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = main
    Session.current = session = Session(Script(_real_standard_error()))
    block = Block(session, "script", program.as_json)
    ending: BaseException | None = None
    # Python runs this after it has waited for the script's threads, and after its exit handlers.
    atexit.register(lambda: block.end(ending))
    block.watch(program.detail)
    try:
        _execute(program, main)
    except SystemExit as error:
        # The error's own frames must go now, so that they close their files.
        ending = SystemExit(error.code)
        raise
    except BaseException as error:
        try:
            sys.excepthook(type(error), error, _without_our_frames(error))
        except Exception:
            sys.__excepthook__(type(error), error, error.__traceback__)
        sys.excepthook = _say_nothing
        block.end(error)
        raise


def _import_what_the_report_needs() -> None:
    """Later on, the script's own `queue.py` or the like could hide a standard module."""
    for module in _NEEDED_AT_THE_END:
        importlib.import_module(f"..{module}", __package__)


def _real_standard_error() -> TextIO:
    """The script may replace, wrap or close `sys.stderr`."""
    return open(2, "w", encoding=sys.stderr.encoding, errors="backslashreplace", closefd=False)


def _execute(program: Program, main: ModuleType) -> None:
    path = os.path.abspath(program.target)
    sys.argv = ["-m" if program.is_module else program.target, *program.arguments]
    if program.is_module:
        _look_first_in(os.getcwd())
        _RUNPY._run_module_as_main(program.target)
    elif pkgutil.get_importer(path):  # It is a folder or a zip file.
        _look_first_in(path)
        _RUNPY._run_module_as_main("__main__", alter_argv=False)
    else:
        _look_first_in(os.path.dirname(os.path.realpath(path)))
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        with io.open_code(path) as file:
            code = compile(file.read(), path, "exec", dont_inherit=True)
        exec(code, vars(main))


def _look_first_in(folder: str) -> None:
    """Replace the folder that Python put at the start of `sys.path` for us."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder
        _forget_modules_hidden_by(folder)


def _forget_modules_hidden_by(folder: str) -> None:
    """The script may have its own `queue.py`. What Python imports up to `site` would win anyway."""
    names = list(sys.modules)
    ours = names[names.index("site") + 1 :] if "site" in names else []
    for name in ours:
        package = name.partition(".")[0]
        found = PathFinder.find_spec(package, [folder])
        is_hidden = found and found.origin and package not in sys.builtin_module_names
        if is_hidden and package not in ("__main__", "jupyter_gpumem"):
            del sys.modules[name]


def _without_our_frames(error: BaseException) -> TracebackType | None:
    while error.__traceback__ and frames.is_ours(error.__traceback__.tb_frame):
        error.__traceback__ = error.__traceback__.tb_next
    return error.__traceback__


def _say_nothing(*_: object) -> None:
    """The traceback has been shown."""
