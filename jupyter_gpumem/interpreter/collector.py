"""Pause the garbage collector, and list its objects safely while other threads run."""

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
    """Turn the collector off, so that our short-lived objects do not set off a collection."""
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
    """Return the objects that the collector tracks, or one generation of them, except tuples."""
    return _without_tuples(partial(gc.get_objects, generation))


def instances(cls: type) -> list[Any]:
    """Find the instances of a Python class and its subclasses. Each refers to its class."""
    classes = [cls]
    for parent in classes:  # The list grows during the loop.
        classes += type.__subclasses__(parent)
    referrers = _without_tuples(partial(gc.get_referrers, *classes))
    return [value for value in referrers if is_a(value, cls)]


def _without_tuples(fetch: Callable[[], list[Any]]) -> list[Any]:
    """Call `fetch` and drop the tuples from its result, before any other thread can run.

    The collector also lists tuples that a thread is still filling, and `tuple(iterator)` raises
    SystemError if it finds a second reference to its tuple. Threads switch only between Python
    instructions, so a plain loop would not do. These three steps are chained iterators, which all
    run in C within the one call to `next`.
    """
    fetched: list[Any] = []
    fill: Iterator[Any] = filter(None, map(fetched.extend, starmap(fetch, [()])))
    others = compress(fetched, map(is_not, map(type, fetched), repeat(tuple)))
    clear: Iterator[Any] = iter(fetched.clear, None)
    with paused():
        # The result is made after the fetch, or it would be in the list and so contain itself.
        return next(map(list, chain(fill, [chain(others, clear)])))
