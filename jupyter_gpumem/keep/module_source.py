"""What the file of a user's module says of its constants."""

import os
import re
import struct
import sys
from pathlib import Path

from ..interpreter.objects import own_attributes
from .module_places import Place

_BYTECODE_HEADER = struct.Struct("<4xIII")  # It has flags, and its source's time and size.


def rebinds(place: Place) -> bool:
    """Whether the module has a statement that gives this place a new value after the import."""
    try:
        source = Path(own_attributes(sys.modules[place.module])["__file__"]).read_bytes()
    except OSError:
        return False
    owner, _, name = re.escape(place.name).rpartition(r"\.")
    statement = rf"\.{name}\s*[-+*/|]?=" if owner else rf"\bglobal\b.*\b{name}\b"
    return re.search(statement.encode(), source) is not None


def was_edited(module: str) -> bool:
    """Whether its file has changed since the import. The user then wants its new constants."""
    attributes = own_attributes(sys.modules[module])
    try:
        with open(attributes["__cached__"], "rb") as file:
            has_a_hash, time, size = _BYTECODE_HEADER.unpack(file.read(_BYTECODE_HEADER.size))
        source = os.stat(attributes["__file__"])
    except (OSError, KeyError, TypeError, struct.error):
        return False
    return not has_a_hash and (time, size) != (int(source.st_mtime), source.st_size)
