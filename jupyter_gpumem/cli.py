"""`gpumem` in a terminal. It needs neither PyTorch nor IPython."""

import dataclasses
import io
import json
import sys
from collections.abc import Sequence
from typing import Any

from . import api, commands
from .errors import GpumemError
from .results import as_json
from .views import text


def main(words: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a legacy console has no block characters
    try:
        request = commands.parse("gpumem", sys.argv[1:] if words is None else words)
        result = _run(request.command.name, request.arguments)
    except commands.HelpWanted as wanted:
        print(wanted)
        return 0
    except GpumemError as error:
        lines = map(text.printable, f"gpumem: {error}".split("\n"))
        print(*lines, sep="\n", file=sys.stderr)
        return 2 if isinstance(error, commands.UsageProblem) else 1
    except KeyboardInterrupt:
        return 130
    print(json.dumps(as_json(result)) if request.as_json else text.render(request.document(result)))
    return 0


def _run(name: str, arguments: dict[str, Any]) -> object:
    if name == "":
        account = api.account()
        return dataclasses.replace(
            account, host_used=None, notes=account.notes[: not account.devices]
        )
    if name == "explain":
        return _explain(arguments.get("file", "-"))
    if name == "pick":
        from .actions.pick import pick

        return pick(arguments.get("count", 1), apply=False)
    if name == "autoload":
        from .actions.autoload import autoload

        state = arguments.get("state")
        if state not in (None, "on", "off"):
            raise commands.UsageProblem(f"autoload takes on or off, not {state!r}.")
        return autoload(None if state is None else state == "on")
    return getattr(api, name)(**arguments)


def _explain(path: str) -> object:
    from .diagnosis import explain, pasted

    if path == "-":
        if sys.stdin.isatty():
            print("Paste the error, then press Ctrl-D (Ctrl-Z on Windows).", file=sys.stderr)
        return explain.explain_pieces(pasted.decoded(sys.stdin.buffer))
    try:
        with open(path, "rb") as file:
            return explain.explain_pieces(pasted.decoded(file))
    except OSError as error:
        raise GpumemError(f"Cannot read {path}: {error.strerror}.") from None
