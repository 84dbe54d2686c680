"""`%gpumem` and `%%gpuwatch`."""

import contextlib
import re
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_cell_magic, magics_class, no_var_expand

from ... import api
from ...errors import GpumemError, InterruptedTooLate
from ...holders.targets import BRACKETS
from .. import commands
from . import watch
from .frontend import ShellFrontend
from .hooks import Hooks

_WORD = re.compile(rf"""#.*|"([^"]*)"|'([^']*)'|`([^`]*)`|((?:{BRACKETS}|[^\s,#])+)""")


def _words(line: str) -> list[str]:
    """A path's keys may have spaces, commas and `#`. Any other path with spaces goes in quotes."""
    words = [word for groups in _WORD.findall(line) if (word := "".join(groups))]
    if "→" in words:
        raise GpumemError("Put a path that has spaces in quotes.")
    return words


@magics_class
class GpuMemMagics(Magics):
    """They show their results and return nothing, so nothing lands in `Out`."""

    shell: Any

    def __init__(self, frontend: ShellFrontend, hooks: Hooks) -> None:
        super().__init__(frontend.shell)
        self._frontend, self._hooks = frontend, hooks

    @no_var_expand
    @line_cell_magic
    def gpumem(self, line: str, cell: str | None = None) -> None:
        """See what holds GPU memory, and get it back. Start with `%gpumem why`.

        %gpumem                  Where each card's memory is
        %gpumem cells            Changes and peaks by cell
        %gpumem why [NAME]       What holds the memory, since which cell, and the fix

        Ways to get it back, from the gentlest. Each takes --dry-run. A NAME is a variable, or a
        path as `why` prints it.

        %gpumem clean            Drop what none of your variables holds, and empty the cache
        %gpumem detach NAME...   Keep these values and drop their autograd graphs
        %gpumem compact NAME...  Copy these out of the large storages or segments that they pin
        %gpumem offload NAME...  Move every tensor under these names to the CPU
        %gpumem free NAME...     Delete these variables and their hidden references
        %gpumem park             Move all tensors off the cards, until resume
        %gpumem resume [NAME...] Bring back what park or offload moved
        %gpumem release [--keep] End this kernel's process and its workers
        %gpumem restore [PATH]   Read back the variables that release --keep wrote to disk
        %gpumem kill PID         End a GPU process of yours, or what keeps an orphan

        `release --keep` stops if data would be lost, unless you add --force. `restore --list` shows
        the files that wait, and `restore --replace` also overwrites variables that exist.

        %gpumem processes        Who is on the cards
        %gpumem explain [FILE]   The cause of the last GPU error, or of one in a log or notebook
        %%gpumem explain         The cause of a pasted error
        %gpumem fix [N]          Carry out the last diagnosis's first remedy, or its Nth
        %gpumem doctor           Check the set-up
        %gpumem pick [N]         Choose the N freest cards, before CUDA starts
        %gpumem widget           A live view with buttons, for front ends without the sidebar
        %gpumem quiet [all|off]  No footers; with all, no warnings either

        Every command takes --json, and is also a function of `jupyter_gpumem`.
        See `%%gpuwatch?` for one cell in detail, and `%config GpuMem` for settings.
        """
        try:
            request = commands.parse(commands.MAGIC, _words(line))
            if cell is not None and request.name != "explain":
                raise GpumemError("Only explain takes a cell. Write %gpumem, with one % sign.")
            self._run(request, cell)
            return
        except commands.HelpWanted as wanted:
            print(wanted)
            return
        except InterruptedTooLate as interrupt:
            self._frontend.show(interrupt.result, request.as_json)
            raise
        except GpumemError as error:
            problem = str(error)
        raise UsageError(problem)  # outside the handler, so that it keeps none of our frames

    def _run(self, request: commands.Request, cell: str | None) -> None:
        name, arguments, as_json = request
        frontend = self._frontend
        if as_json and (span := self._hooks.own_span()):
            span.prints_json = True
        if name == "widget":
            result: object = self._display_widget()
        else:
            positional = arguments.pop("names", [] if cell is None else [cell])
            function = api.prepare_release if name == "release" else getattr(api, name)
            with contextlib.nullcontext() if as_json else frontend.output.showing_progress():
                result = function(*positional, **arguments)
        if as_json or name not in ("widget", "quiet"):
            frontend.show(result, as_json)
        if name == "release" and not arguments["dry_run"]:
            frontend.end_process()

    def _display_widget(self) -> dict[str, str]:
        from .widget import MemoryWidget  # ipywidgets is slow to import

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
        except commands.HelpWanted as wanted:
            print(wanted)
            return
        except GpumemError as error:
            raise UsageError(str(error)) from None
        self._hooks.watch(options)
        self.shell.run_cell(cell).raise_error()
