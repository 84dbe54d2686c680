"""The garbage collector's list of objects, which includes those that are still being built."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, compress, repeat, starmap
from operator import is_not
from typing import Any

from .objects import is_a


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Our many short-lived objects would otherwise set off a collection of the user's heap."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def first_use() -> contextlib.AbstractContextManager[None]:
    """Wrap the import of a feature that loads only when it is needed.

    An import makes enough objects to start a full collection. That would free the garbage that the
    feature is about to report, and on a dead CUDA context it could abort the process.
    """
    return paused()


def tracked_objects(generation: int | None = None) -> list[Any]:
    """All that the collector tracks, or one generation of it, except tuples."""
    return _without_tuples(partial(gc.get_objects, generation))


def instances(cls: type) -> list[Any]:
    """The instances of a Python class and its subclasses, found by their reference to it."""
    classes = [cls]
    for each in classes:  # the list grows during the loop
        classes += type.__subclasses__(each)
    referrers = _without_tuples(partial(gc.get_referrers, *classes))
    return [value for value in referrers if is_a(value, cls)]


def _without_tuples(fetch: Callable[[], list[Any]]) -> list[Any]:
    """`[each for each in fetch() if type(each) is not tuple]`, with no thread running meanwhile.

    `tuple(iterator)` raises SystemError if it finds a second reference to the tuple that it is
    filling. Threads switch only between Python instructions, so these steps are chained iterators,
    which all run in C within the one call to `next`.
    """
    found: list[Any] = []
    fill: Iterator[Any] = filter(None, map(found.extend, starmap(fetch, [()])))
    others = compress(found, map(is_not, map(type, found), repeat(tuple)))
    clear: Iterator[Any] = iter(found.clear, None)
    with paused():
        # The result is made after the fetch, or it would be in the list and so contain itself.
        return next(map(list, chain(fill, [chain(others, clear)])))
