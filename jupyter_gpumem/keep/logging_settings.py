"""The levels and the handlers of loggers, as plain data. Pickle keeps only a logger's name."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

from ..interpreter.libraries import is_users_module

_UNTOUCHED = {"level": logging.NOTSET, "propagate": True, "handlers": []}
_STYLES = {logging.PercentStyle: "%", logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}


def read() -> dict[str, dict[str, Any]]:
    found = {}
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        if not isinstance(logger, logging.Logger):
            continue
        # A library adds its own handlers as it is imported.
        handlers = (
            [] if _is_a_librarys(logger.name) else [*filter(None, map(described, logger.handlers))]
        )
        found[logger.name] = {
            "level": logger.level,
            "propagate": logger.propagate,
            "handlers": handlers,
        }
    return found


def changed_from(fresh: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """A library's logger that `fresh` lacks belongs to a module that it imports on demand."""
    changed = {}
    for name, settings in read().items():
        if name in fresh:
            has_changed = settings != fresh[name]
        else:
            has_changed = settings != _UNTOUCHED and not _is_a_librarys(name)
        if has_changed:
            changed[name] = settings
    return changed


def described(handler: Any) -> dict[str, Any] | None:
    """None unless it writes plain lines to a file or to a standard stream."""
    formatter = handler.formatter or logging.Formatter()
    if type(formatter) is not logging.Formatter or handler.filters:
        return None
    style = _STYLES[type(formatter._style)]
    common = {"level": handler.level, "format": (formatter._fmt, formatter.datefmt, style)}
    if type(handler) is logging.FileHandler:
        return common | {"file": handler.baseFilename, "encoding": handler.encoding}
    for stream in ("stdout", "stderr"):
        if type(handler) is logging.StreamHandler and handler.stream is getattr(sys, stream):
            return common | {"stream": stream}
    return None


def apply(settings: dict[str, dict[str, Any]]) -> None:
    """A logger that has handlers already keeps those."""
    for name, kept in settings.items():
        logger = logging.getLogger(name)
        logger.setLevel(kept["level"])
        logger.propagate = kept["propagate"]
        if not logger.handlers:
            for description in kept["handlers"]:
                with contextlib.suppress(OSError):  # The file's folder may have gone.
                    logger.addHandler(_handler(description))


@contextlib.contextmanager
def appending_to_logs() -> Iterator[None]:
    """A module that starts a log afresh at its import goes on with that log when we import it."""
    plain_open = logging.FileHandler._open

    def open_to_append(handler: logging.FileHandler) -> Any:
        handler.mode = handler.mode.replace("w", "a")
        return plain_open(handler)

    logging.FileHandler._open = open_to_append  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        logging.FileHandler._open = plain_open  # type: ignore[method-assign]


def _is_a_librarys(logger_name: str) -> bool:
    package = logger_name.partition(".")[0]
    return package in sys.modules and not is_users_module(package)


def _handler(description: dict[str, Any]) -> logging.Handler:
    handler: logging.Handler
    if "file" in description:
        handler = logging.FileHandler(description["file"], encoding=description["encoding"])
    else:
        handler = logging.StreamHandler(getattr(sys, description["stream"]))
    handler.setLevel(description["level"])
    handler.setFormatter(logging.Formatter(*description["format"]))
    return handler
