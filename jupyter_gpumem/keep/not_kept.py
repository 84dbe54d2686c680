"""Name the changes inside modules that will not come back."""

import logging
from collections.abc import Iterable
from typing import Any

from ..interpreter.objects import is_a
from . import logging_settings
from .cell_code import CellCode
from .module_state import ModuleState


def names(
    code: CellCode, modules: ModuleState, failed: Iterable[str], variables: dict[str, Any]
) -> list[str]:
    """`failed` has the libraries' values that could not be written."""
    measured = [*map(str, modules.patched), *map(str, modules.reset), *failed]
    by_full_name = dict(zip(measured, measured, strict=True))
    compared = {*map(str, modules.users_places), *modules.changes}
    endings = {tuple(name.split(".")[-2:]) for name in measured}  # `nn.Module` has a longer name.
    for full_name, as_typed in code.changes_in_modules.items():
        if (
            compared.isdisjoint(_prefixes(full_name))
            and tuple(full_name.split(".")[-2:]) not in endings
        ):
            by_full_name[full_name] = as_typed
    extensions = [f"%load_ext {name}" for name in code.extensions]
    return [*by_full_name.values(), *_unusual_loggers(code, variables), *extensions]


def _prefixes(dotted_name: str) -> list[str]:
    words = dotted_name.split(".")
    return [".".join(words[:length]) for length in range(2, len(words) + 1)]


def _unusual_loggers(code: CellCode, variables: dict[str, Any]) -> list[str]:
    found = []
    for name, logger in variables.items():
        is_the_users = is_a(logger, logging.Logger) and name not in code.origins
        if is_the_users and not all(map(logging_settings.described, logger.handlers)):
            found.append(f"{name}.handlers")
    return found
