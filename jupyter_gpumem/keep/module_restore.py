"""Put back what had changed inside modules, unless this process has changed it too."""

import contextlib
import importlib
import sys
from typing import Any

from ..holders.roots import RootProvider
from ..interpreter.objects import MISSING
from . import data, module_state
from .archive import ModuleValue
from .fingerprint import Fingerprinter
from .module_places import Place


def changed_here(values: list[ModuleValue], roots: RootProvider) -> list[ModuleValue]:
    """Those whose places now have something that is neither fresh nor what was kept."""
    imported = [value for value in values if value.module in sys.modules]
    if not imported:
        return []
    fingerprinter = Fingerprinter(roots, lambda source: data.checksum(source, lambda piece: None))
    found = []
    for value in imported:
        present = Place(value.module, value.attribute).value()
        if (
            present is not MISSING
            and fingerprinter.summary(present)[0].digest not in value.replaces
        ):
            found.append(value)
    return found


def import_modules(values: list[ModuleValue]) -> None:
    for value in values:
        with contextlib.suppress(Exception):  # `put_back` will say what is wrong.
            importlib.import_module(value.module)


def put_back(value: ModuleValue, kept: Any) -> str | None:
    """Returns the reason if it fails."""
    if value.module not in sys.modules:
        return "its module cannot be imported"
    try:
        module_state.put_back(Place(value.module, value.attribute), kept, value.refills)
    except (AttributeError, TypeError) as error:
        return f"its module has changed ({error})"
    return None
