"""Our fault never fails the user's cell."""

import contextlib
import logging
import os
from collections.abc import Iterator


@contextlib.contextmanager
def never_failing_the_cell() -> Iterator[None]:
    try:
        yield
    except Exception:
        if os.environ.get("JUPYTER_GPUMEM_DEBUG"):
            raise
        logging.getLogger("jupyter_gpumem").debug("A step was skipped", exc_info=True)
