"""`gpumem run`: run a script as `python` would, in this process, and report on standard error."""

import atexit
import builtins
import contextlib
import importlib
import io
import os
import pkgutil
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple, TextIO

from ..errors import GpumemError
from ..interpreter import frames
from ..session import commands
from ..session.block import Block
from ..session.frontend import Detail
from ..session.script import Script
from ..session.session import Session
from ..session.spill_block import SpillBlock
from ..spilling import support
from . import parsing

# runpy's function for `python -m` is private, but it is as old as that flag.
_RUNPY: Any = runpy
_NEEDED_AT_THE_END = (
    "diagnosis.diagnoser",
    "diagnosis.messages",
    "machine.gpu_processes",
    "peak.messages",
)


class Program(NamedTuple):
    """The user's program, and what to report of it."""

    target: str  # This is a path, or the name of a module.
    is_module: bool
    arguments: list[str]
    detail: Detail
    spills: bool
    as_json: bool


def parse(words: Sequence[str]) -> Program:
    """Parse our flags, which come before the script. Words after the script are its arguments."""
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
    if not is_module:
        _check_readable(target)
    detail = Detail(request.arguments["lines"], request.arguments["layers"])
    spills = request.arguments["spill"]
    if spills and any(detail):
        raise parsing.UsageProblem("--spill cannot be combined with --lines or --layers.")
    if spills:
        support.require()
    return Program(target, is_module, rest[1:], detail, spills, request.as_json)


def _check_readable(path: str) -> None:
    if not os.path.exists(path):
        raise GpumemError(f"Cannot run {path}: No such file. To run a module, put -m before it.")
    if not os.access(path, os.R_OK):
        raise GpumemError(f"Cannot run {path}: Permission denied.")


def run(program: Program) -> None:
    """Run and watch the program. Its exception is raised again, so Python sets the exit status."""
    _import_what_the_report_needs()
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = main
    session = Session(Script(_real_standard_error()))
    Session.current = session
    block = Block(session, "script", program.as_json)
    ending: BaseException | None = None
    # Python runs this after it has waited for the script's threads, and after its exit handlers.
    atexit.register(lambda: block.end(ending))
    spill: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if program.spills:
        spill = SpillBlock(session, program.as_json, is_the_whole_script=True)
    else:
        block.watch(program.detail)
    try:
        with spill:
            _execute(program, main)
    except SystemExit as error:
        # Keeping the error itself would keep its frames, whose files must close and flush now.
        ending = SystemExit(error.code)
        raise
    except BaseException as error:
        # The traceback is printed here so that it comes before the report.
        _print_traceback(error)
        sys.excepthook = _say_nothing
        block.end(error)
        raise


def _import_what_the_report_needs() -> None:
    """Import these now, before a file such as the script's `queue.py` hides a standard module."""
    for module in _NEEDED_AT_THE_END:
        importlib.import_module(f"..{module}", __package__)


def _real_standard_error() -> TextIO:
    """Open standard error again, since the script may replace, wrap or close `sys.stderr`."""
    return open(2, "w", encoding=sys.stderr.encoding, errors="backslashreplace", closefd=False)


def _execute(program: Program, main: ModuleType) -> None:
    path = os.path.abspath(program.target)
    sys.argv = [program.target, *program.arguments]
    if program.is_module:
        sys.argv[0] = "-m"  # Python shows this until runpy has found the module's file.
        _look_first_in(os.getcwd())
        _RUNPY._run_module_as_main(program.target)
    elif pkgutil.get_importer(path):  # The target is a folder or a zip file.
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
    """Unload the modules that we imported and that the script has its own version of.

    Python imports the modules up to `site` before any script, so those stay.
    """
    names = list(sys.modules)
    if "site" not in names:
        return
    for name in names[names.index("site") + 1 :]:
        package = name.partition(".")[0]
        if package in ("__main__", "jupyter_gpumem") or package in sys.builtin_module_names:
            continue
        spec = PathFinder.find_spec(package, [folder])
        if spec and spec.origin:
            del sys.modules[name]


def _print_traceback(error: BaseException) -> None:
    """Print the error as Python would, without our frames."""
    while error.__traceback__ and frames.is_ours(error.__traceback__.tb_frame):
        error.__traceback__ = error.__traceback__.tb_next
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except Exception:
        sys.__excepthook__(type(error), error, error.__traceback__)


def _say_nothing(*_: object) -> None:
    """Stand in for `sys.excepthook` once the traceback has been printed."""
