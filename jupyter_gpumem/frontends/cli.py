"""`gpumem` in a terminal. It needs neither PyTorch nor IPython.

Each subcommand imports what it needs, so that the program starts quickly.
"""

import dataclasses
import io
import sys
from collections.abc import Callable, Sequence

from ..display import text
from ..errors import GpumemError
from ..results import to_json
from ..session import commands
from ..session.views import document_for
from ..session.wording import TERMINAL
from . import parsing


def main(words: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if words is None else words)
    try:
        if words[:1] != ["run"]:
            request = parsing.parse(commands.TERMINAL, words)
            _show(_SUBCOMMANDS[request.name](**request.arguments), request.as_json)
            return 0
        from . import run

        program = run.parse(words[1:])
    except parsing.HelpWanted as wanted:
        print(wanted)
        return 0
    except GpumemError as error:
        for line in f"gpumem: {error}".split("\n"):
            print(text.printable(line), file=sys.stderr)
        return 2 if isinstance(error, parsing.UsageProblem) else 1
    except KeyboardInterrupt:
        return 130
    # The handlers above are not for the errors of the user's script.
    run.run(program)
    return 0


def _show(result: object, as_json: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A legacy console has no block characters.
        sys.stdout.reconfigure(errors="replace")
    if as_json:
        print(to_json(result))
    else:
        print(text.render(document_for(result, TERMINAL)))


def _account() -> object:
    """Leave out what concerns this process alone. Without GPUs, the first note says why."""
    from ..tracking import own_account

    account = own_account.read()
    notes = () if account.devices else account.notes[:1]
    return dataclasses.replace(account, host_used=None, notes=notes)


def _autoload(state: str | None = None) -> object:
    from .autoload import autoload

    enable = {None: None, "on": True, "off": False}
    if state not in enable:
        raise parsing.UsageProblem(f"autoload takes on or off, not {state!r}.")
    return autoload(enable[state])


def _doctor() -> object:
    from ..checkup import check_up

    return check_up(TERMINAL)


def _explain(file: str = "-") -> object:
    from ..error_text import log_text
    from ..error_text.explain import explain_file, explain_text

    if file != "-":
        return explain_file(file, TERMINAL)
    if sys.stdin.isatty():
        print("Paste the error, then press Ctrl-D (Ctrl-Z on Windows).", file=sys.stderr)
    return explain_text(log_text.read(sys.stdin.buffer), TERMINAL)


def _kill(pid: int, dry_run: bool) -> object:
    from ..gpus.kill import kill

    return kill(pid, TERMINAL, dry_run)


def _pick(count: int = 1) -> object:
    from ..gpus.pick import pick

    return pick(count, apply=False)


def _processes() -> object:
    from ..machine import gpu_processes, nvml_thread

    return gpu_processes.identify(nvml_thread.read(), {})


def _misplaced_run(**_: object) -> object:
    raise parsing.UsageProblem("Put the flags after run: gpumem run --json SCRIPT.")


_SUBCOMMANDS: dict[str, Callable[..., object]] = {
    "account": _account,
    "autoload": _autoload,
    "doctor": _doctor,
    "explain": _explain,
    "kill": _kill,
    "pick": _pick,
    "processes": _processes,
    "run": _misplaced_run,
}
