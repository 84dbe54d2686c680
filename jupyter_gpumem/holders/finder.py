"""The entrance to the search of the heap, which is imported only when it is first needed."""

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

# With its first look and the rest of its work, a warning then takes up to two seconds.
AUTOMATIC_SECONDS = 1.4


class HolderFinder:
    """Searches one process's heap."""

    def __init__(self, roots: RootProvider, origins: Origins, wording: Wording) -> None:
        self._roots, self._origins, self._wording = roots, origins, wording

    def find(
        self, name: str | None = None, seconds: float = math.inf, progress: Progress | None = None
    ) -> Holders:
        """All holders, or those of one path or variable, alive or deleted."""
        with first_use():
            from . import moved_holders, targets

        is_former = name in self._origins.former_names().values()
        if name is not None and not is_former:
            targets.check_early(self._roots, name)
        if not runtime.started():
            return Holders(_name=name)
        clock = Clock(seconds, progress)
        parked = moved_holders.parked_holders(self._roots, name, clock)
        try:
            return replace(self._on_the_cards(name, is_former, clock), parked=parked)
        except GpumemError:  # a path such as `Out[7]` is known only by what it holds
            if not parked or name is None:
                raise
            return Holders(parked=parked, _name=name)

    def _on_the_cards(self, name: str | None, is_former: bool, clock: Clock) -> Holders:
        from . import targets

        variables = self._roots.variable_names()
        with self._searching(clock) as search:
            if name is None:
                return search.holders()
            if is_former and self._roots.namespace.get(name) is None:
                return search.holders_of_deleted(name)
            return search.holders_under(targets.resolve(search.snapshot, variables, name))

    def find_among(self, selection: "Selection | None", seconds: float = 0) -> Holders:
        """The holders of some blocks, from an automatic search."""
        if not runtime.started():
            return Holders()
        with self.automatic_search(seconds) as search:
            return search.holders(selection)

    def automatic_search(
        self, seconds: float = 0, passing: Collection[int] = ()
    ) -> contextlib.AbstractContextManager["Search"]:
        """`passing` has the nodes that our callers refer to for now, such as an exception."""
        being_handled = [id(each) for each in sys.exc_info()[1:] if each is not None]
        return self._searching(Clock(seconds or AUTOMATIC_SECONDS), [*passing, *being_handled])

    @contextlib.contextmanager
    def _searching(self, clock: Clock, passing: Collection[int] = ()) -> Iterator["Search"]:
        with first_use():
            from . import snapshot as snapshots
            from .block_metadata import BlockMetadata
            from .search import Search

        with snapshots.take(self._roots, clock, passing) as snapshot:
            metadata = BlockMetadata(snapshot.blocks, self._origins, snapshot.namespace)
            yield Search(snapshot, metadata, self._wording, clock)
