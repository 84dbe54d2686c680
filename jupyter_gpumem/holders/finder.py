"""Start a search of the heap. The modules that do the search are imported on first use."""

import contextlib
import math
import sys
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ..errors import GpumemError
from ..interpreter.collector import first_use
from ..pytorch import runtime
from ..results.fixes import Wording
from ..results.holders import Holders
from ..tracking.origins import Origins
from .clock import Clock, Progress
from .roots import RootProvider

if TYPE_CHECKING:
    from .search import Search, Selection

# A search that the user did not ask for stops after this long. A whole warning then takes up to
# two seconds.
AUTOMATIC_SECONDS = 1.4


class HolderFinder:
    """Searches this process's heap for whatever holds GPU memory."""

    def __init__(self, roots: RootProvider, origins: Origins, wording: Wording) -> None:
        self._roots = roots
        self._origins = origins
        self._wording = wording

    def find(
        self, name: str | None = None, seconds: float = math.inf, progress: Progress | None = None
    ) -> Holders:
        """Return all holders, or those of one path or variable. The variable may be deleted."""
        with first_use():
            from . import search, targets

        was_a_variable = name in self._origins.former_names().values()
        if name is not None and not was_a_variable:
            targets.check_early(self._roots, name)
        if not runtime.started():
            return Holders(_name=name)
        clock = Clock(seconds, progress)
        parked = search.parked_holders(self._roots, name, clock)
        spilled = search.spilled_holders(self._roots, name, clock)
        try:
            on_the_gpus = self._on_the_gpus(name, was_a_variable, clock)
        except GpumemError:
            # A path such as `Out[7]` is unknown to a search in which it holds nothing.
            if not (parked or spilled) or name is None:
                raise
            on_the_gpus = Holders(_name=name)
        return replace(on_the_gpus, parked=parked, spilled=spilled)

    def _on_the_gpus(self, name: str | None, was_a_variable: bool, clock: Clock) -> Holders:
        from . import targets

        variables = self._roots.variable_names()
        with self._searching(clock) as search:
            if name is None:
                return search.holders()
            if was_a_variable and self._roots.namespace.get(name) is None:
                return search.holders_of_deleted(name)
            return search.holders_under(targets.resolve(search.snapshot, variables, name))

    def find_among(self, selection: "Selection | None", seconds: float = 0) -> Holders:
        """Return the holders of the selected blocks, from a search with a time limit."""
        if not runtime.started():
            return Holders()
        with self.automatic_search(seconds) as search:
            return search.holders(selection)

    def automatic_search(
        self, seconds: float = 0, passing: Collection[int] = ()
    ) -> contextlib.AbstractContextManager["Search"]:
        """Search with a time limit.

        `passing` has the nodes that the caller refers to for the moment, such as an exception.
        Their reference counts are not checked.
        """
        being_handled = [id(value) for value in sys.exc_info()[1:] if value is not None]
        return self._searching(Clock(seconds or AUTOMATIC_SECONDS), [*passing, *being_handled])

    @contextlib.contextmanager
    def _searching(self, clock: Clock, passing: Collection[int] = ()) -> Iterator["Search"]:
        with first_use():
            from . import snapshot as snapshots
            from .search import Search

        with snapshots.take(self._roots, clock, passing) as snapshot:
            yield Search(snapshot, self._origins, self._wording, clock)
