"""The exception that the package raises on purpose, and the guard against those it does not."""

import contextlib
import logging
import os
from collections.abc import Iterator


class GpumemError(Exception):
    """A request that cannot be carried out. The message says why."""


@contextlib.contextmanager
def logging_our_faults() -> Iterator[None]:
    """Wraps work that the user did not ask for, so that a fault in it cannot fail their code."""
    try:
        yield
    except Exception:
        if os.environ.get("JUPYTER_GPUMEM_DEBUG"):
            raise
        logging.getLogger("jupyter_gpumem").debug("A step was skipped", exc_info=True)
