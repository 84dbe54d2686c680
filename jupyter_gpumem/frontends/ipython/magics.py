"""`%gpumem`, `%%gpuwatch` and `%%gpuspill`."""

import re
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_cell_magic, magics_class, no_var_expand

from ... import api
from ...errors import GpumemError, InterruptedTooLate
from ...holders.path_syntax import BRACKETS
from ...interpreter.collector import first_use
from ...session import commands
from .. import parsing
from . import spill_hook, watch
from .frontend import ShellFrontend
from .hooks import Hooks

_WORD = re.compile(rf"""#.*|"([^"]*)"|'([^']*)'|`([^`]*)`|((?:{BRACKETS}|[^\s,#])+)""")
_HELP = """See what holds GPU memory, and get it back. Start with `%gpumem why`.

{commands}

A NAME is a variable, or a path as `why` prints it. The commands that get memory back are listed
from the gentlest, `clean`, to `release`. `%%gpumem explain` explains an error that you paste
below it.

Every command is also a function of `jupyter_gpumem`.
See `%%gpuwatch?` for one cell in detail, `%%gpuspill?` for a cell that needs more than the GPU
has, and `%config GpuMem` for settings.
"""


def _words(line: str) -> list[str]:
    """A path's keys may have spaces, commas and `#`. Any other path with spaces goes in quotes."""
    matches = ["".join(groups) for groups in _WORD.findall(line)]
    words = list(filter(None, matches))  # A comment has matched no group.
    if "→" in words:
        raise GpumemError("Put a path that has spaces in quotes.")
    return words


def _call(request: parsing.Request, cell: str | None) -> object:
    """Call the function of `api` that a command stands for."""
    arguments = dict(request.arguments)
    if request.name == "release":
        # The magic shows the report in its own way before it ends the kernel.
        return api.prepare_release(**arguments)
    if cell is not None:
        return api.explain(cell, **arguments)
    names = arguments.pop("names", [])
    return getattr(api, request.name)(*names, **arguments)


@magics_class
class GpuMemMagics(Magics):
    """The magics show their results and return nothing, so that nothing lands in `Out`."""

    shell: Any

    def __init__(self, frontend: ShellFrontend, hooks: Hooks) -> None:
        super().__init__(frontend.shell)
        self._frontend = frontend
        self._hooks = hooks

    @no_var_expand
    @line_cell_magic
    def gpumem(self, line: str, cell: str | None = None) -> None:
        try:
            request = parsing.parse(commands.MAGIC, _words(line))
            if cell is not None and request.name != "explain":
                raise GpumemError("Only explain takes a cell. Write %gpumem, with one % sign.")
            self._run(request, cell)
            return
        except parsing.HelpWanted as wanted:
            print(wanted)
            return
        except InterruptedTooLate as interrupt:
            self._frontend.show(interrupt.result, request.as_json)
            raise
        except GpumemError as error:
            problem = str(error)
        # An error that is raised outside the handler keeps none of our frames alive.
        raise UsageError(problem)

    gpumem.__doc__ = _HELP.format(commands=parsing.overview(commands.MAGIC))

    def _run(self, request: parsing.Request, cell: str | None) -> None:
        name, arguments, as_json = request
        frontend = self._frontend
        span = self._hooks.own_span()
        if as_json and span:
            span.prints_json = True
        if name == "widget":
            result: object = self._display_widget()
        elif as_json:
            result = _call(request, cell)
        else:
            with frontend.output.showing_progress():
                result = _call(request, cell)
        if as_json or name not in ("widget", "quiet"):
            frontend.show(result, as_json)
        if name == "release" and not arguments["dry_run"]:
            frontend.end_process()

    def _display_widget(self) -> dict[str, str]:
        with first_use():
            from .widget import MemoryWidget

        widget = MemoryWidget(self._frontend)
        widget.show()
        return {"model_id": widget.box.model_id}

    @no_var_expand
    @cell_magic
    def gpuwatch(self, line: str, cell: str) -> None:
        """Run this cell as usual, and report its GPU memory in detail.

        %%gpuwatch [--lines] [--layers] [--json]

        Shows when and on which line the peak came, what was alive then by line and by role, a
        chart, what the cell left behind and its calls to empty_cache(). These slow the cell:

        --layers  Also the peak by nn.Module
        --lines   Also each source line's own peak, and all that it allocated
        """
        # A well-formed first line never gets here: the hooks have taken it out.
        try:
            options = watch.read_options(line)
        except parsing.HelpWanted as wanted:
            print(wanted)
            return
        except GpumemError as error:
            raise UsageError(str(error)) from None
        self._hooks.watch(options)
        self.shell.run_cell(cell).raise_error()

    @no_var_expand
    @cell_magic
    def gpuspill(self, line: str, cell: str) -> None:
        """Run a cell that needs more than the GPU has, by keeping some tensors in CPU RAM.

        %%gpuspill [--json]

        The cell runs unchanged, but more slowly once the GPU is full. The report says how much it
        needed. Afterwards, what does not fit stays in CPU RAM and still works. It is experimental.
        """
        # A well-formed first line never gets here: the hooks have taken it out.
        try:
            spill_hook.wants_json(line)
        except parsing.HelpWanted as wanted:
            print(wanted)
            return
        except GpumemError as error:
            raise UsageError(str(error)) from None
        self._hooks.spill(line)
        self.shell.run_cell(cell).raise_error()
