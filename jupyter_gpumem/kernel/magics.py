"""`%gpumem` and `%%gpuwatch`."""

import re
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, line_cell_magic, magics_class, no_var_expand

from .. import api
from ..errors import GpumemError
from . import watch
from .tracker import Tracker


@magics_class
class GpuMemMagics(Magics):
    shell: Any

    def __init__(self, shell: Any, tracker: Tracker) -> None:
        super().__init__(shell)
        self._tracker = tracker

    @no_var_expand
    @line_cell_magic
    def gpumem(self, line: str, cell: str | None = None) -> None:
        """See what holds GPU memory, and get it back. Start with `%gpumem why`.

        %gpumem                  Where each card's memory is
        %gpumem cells            Changes and peaks by cell
        %gpumem why [NAME]       What holds the memory, since which cell, and the fix

        Ways to get it back, from the gentlest. Each takes --dry-run.

        %gpumem clean            Drop what none of your variables holds, and empty the cache
        %gpumem detach NAME...   Keep these values and drop their autograd graphs
        %gpumem compact NAME...  Copy these out of the large storages or segments that they pin
        %gpumem offload NAME...  Move every tensor under these names to the CPU
        %gpumem free NAME...     Delete these variables and their hidden references
        %gpumem release          End this kernel's process and all that it started
        %gpumem kill PID         End a GPU process of yours, or what keeps an orphan

        %gpumem processes        Who is on the cards
        %gpumem explain          The cause of the last GPU error; as %%gpumem, of a pasted one
        %gpumem doctor           Check the set-up
        %gpumem pick [N]         Choose the N freest cards, before CUDA starts
        %gpumem widget           A live view with buttons, for front ends without the sidebar
        %gpumem quiet [all|off]  No footers; with all, no warnings either

        Every command takes --json, and is also a function of `jupyter_gpumem`.
        See `%%gpuwatch?` for one cell in detail, and `%config GpuMem` for settings.
        """
        from .. import commands

        try:
            request = commands.parse("%gpumem", re.findall(r"[^\s,]+", line.partition("#")[0]))
            if cell is not None and request.command.name != "explain":
                raise GpumemError("Only explain takes a cell. Write %gpumem, with one % sign.")
            self._run(request, cell)
            return
        except commands.HelpWanted as wanted:
            print(wanted)
            return
        except GpumemError as error:
            problem = str(error)
        raise UsageError(problem)

    def _run(self, request: Any, cell: str | None) -> None:
        from . import output

        name, arguments = request.command.name, request.arguments
        if request.as_json:
            self._tracker.hush()
        if name == "release" and request.as_json and not arguments["dry_run"]:
            from ..actions import release

            output.print_json(release.plan(self.shell, dry_run=False))
            release.carry_out(self.shell)
            raise release.Released
        positional = arguments.pop("names", [] if cell is None else [cell])
        result = getattr(api, name or "account")(*positional, **arguments)
        if name == "widget":
            from IPython.display import display

            display(result)
            result = {"model_id": result.model_id}
        if request.as_json:
            output.print_json(result)
        elif request.command.view:
            output.show(self.shell, request.document(result))

    @no_var_expand
    @cell_magic
    def gpuwatch(self, line: str, cell: str) -> None:
        """Run this cell as usual, and report its GPU memory in detail.

        %%gpuwatch [--lines] [--json]

        Shows the level before and after, the exact peak, a timeline, what the cell left behind
        and its calls to empty_cache(). With --lines, also what each source line allocated; that
        slows the cell.
        """
        # A well-formed first line never gets here: `watch.strip_magic` has taken it out.
        from ..commands import HelpWanted

        try:
            options = watch.read_options(line)
        except HelpWanted as wanted:
            print(wanted)
            return
        except GpumemError as error:
            raise UsageError(str(error)) from None
        self._tracker.gpu.watch(options)
        self.shell.run_cell(cell).raise_error()
