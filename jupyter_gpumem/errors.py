"""The exceptions that the package raises on purpose, and the guard against those it does not."""

import contextlib
import logging
import os
from collections.abc import Iterator


class GpumemError(Exception):
    """A request that cannot be carried out. The message says why."""


class InterruptedTooLate(KeyboardInterrupt):
    """The interrupt came when the action could no longer stop, so it was finished first."""

    def __init__(self, message: str, result: object) -> None:
        super().__init__(message)
        self.result = result


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextlib.contextmanager
def logging_our_faults() -> Iterator[None]:
    """Guard work that the user did not ask for, so that a fault in it cannot fail their code."""
    try:
        yield
    except Exception:
        if os.environ.get("JUPYTER_GPUMEM_DEBUG"):
            raise
        logging.getLogger("jupyter_gpumem").debug("A step was skipped", exc_info=True)
