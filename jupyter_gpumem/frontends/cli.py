"""`gpumem` in a terminal. It needs neither PyTorch nor IPython."""

import dataclasses
import io
import sys
from collections.abc import Sequence
from typing import Any

from .. import api
from ..checkup import check_up
from ..display import text
from ..display.wording import TERMINAL
from ..error_text import log_text
from ..error_text.explain import explain_file, explain_text
from ..errors import GpumemError
from ..gpus.kill import kill
from ..gpus.pick import pick
from ..peak.watch import Detail
from ..results import to_json
from ..results.accounts import Account
from ..results.actions import Autoload
from ..results.diagnoses import Explanation
from ..session.views import document_for
from . import commands, run
from .autoload import autoload


def main(words: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if words is None else words)
    try:
        if words[:1] == ["run"]:
            own_words, program = _split_run(words)
            request = commands.parse(commands.TERMINAL, own_words)
            run.check(program)
        else:
            request = commands.parse(commands.TERMINAL, words)
            _show(_RUN[request.name](**request.arguments), request.as_json)
            return 0
    except commands.HelpWanted as wanted:
        print(wanted)
        return 0
    except GpumemError as error:
        for line in f"gpumem: {error}".split("\n"):
            print(text.printable(line), file=sys.stderr)
        return 2 if isinstance(error, commands.UsageProblem) else 1
    except KeyboardInterrupt:
        return 130
    detail = Detail(request.arguments["lines"], request.arguments["layers"])
    run.run(program, detail, request.as_json)  # outside the handlers, which are not for its errors
    return 0


def _show(result: object, as_json: bool) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy console has no block characters
    print(to_json(result) if as_json else text.render(document_for(result, TERMINAL)))


def _split_run(words: Sequence[str]) -> tuple[list[str], run.Program]:
    """Our flags come before the script. All that follows it is its own."""
    own, rest = ["run"], list(words[1:])
    while rest and rest[0].startswith("-"):
        flag = rest.pop(0)
        if flag.startswith("-m") and flag != "-m":  # as in `python -mpackage`
            flag, rest = "-m", [flag[2:], *rest]
        if flag != "--":
            own.append(flag)
    return [*own, *rest[:1]], run.Program("".join(rest[:1]), "-m" in own, rest[1:])


def _misplaced_run(**_: object) -> None:
    raise commands.UsageProblem("Put the flags after run: gpumem run --json SCRIPT.")


def _account() -> Account:
    """Less what concerns this process alone. Without cards, the first note says why."""
    account = api.account()
    notes = () if account.devices else account.notes[:1]
    return dataclasses.replace(account, host_used=None, notes=notes)


def _explain(file: str = "-") -> Explanation:
    if file != "-":
        return explain_file(file, TERMINAL)
    if sys.stdin.isatty():
        print("Paste the error, then press Ctrl-D (Ctrl-Z on Windows).", file=sys.stderr)
    return explain_text(log_text.read(sys.stdin.buffer), TERMINAL)


def _autoload(state: str | None = None) -> Autoload:
    if state not in (None, "on", "off"):
        raise commands.UsageProblem(f"autoload takes on or off, not {state!r}.")
    return autoload(None if state is None else state == "on")


_RUN: dict[str, Any] = {
    "account": _account,
    "autoload": _autoload,
    "doctor": lambda: check_up(TERMINAL),
    "explain": _explain,
    "kill": lambda pid, dry_run: kill(pid, TERMINAL, dry_run),
    "pick": lambda count=1: pick(count, apply=False),
    "processes": api.processes,
    "run": _misplaced_run,
}
