"""The file through which a kernel tells the server about itself, beside its connection file.

Kernel and server are upgraded apart. A later version may add keys, and never changes one's
meaning, so a reader takes the keys that it knows and checks each one's shape.
"""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

VERSION = 1
SUFFIX = ".gpumem"
_LARGEST_FILE = 4 * 2**20

_NUMBER, _TEXT = (int, float, type(None)), (str, type(None))
_HOLDER = {
    **dict.fromkeys(("path", "description", "advice"), str),
    "bytes": int,
    "fix": _TEXT,
    **dict.fromkeys(("frees", "origin"), _NUMBER),
    "shared_with": [str],
}
_CELL = {
    "count": _NUMBER,
    "cell_id": _TEXT,
    "title": str,
    "ok": bool,
    "devices": [{"index": int, "allocated_delta": int, "peak": _NUMBER}],
}
_USE = {
    "number": int,
    "uuid": _TEXT,
    "name": str,
    "total": int,
    **dict.fromkeys(("allocated", "reserved"), (int, type(None))),
    "has_context": (bool, type(None)),
}
_SHAPE: dict[str, tuple[Any, Any]] = {  # each key's shape, and what stands in for a bad one
    "version": (int, None),
    "pid": (int, None),
    "started": (float, None),
    "nvml_pid": (int, None),
    "notice": (str, None),
    "uses": ([_USE], []),
    "cells": ([_CELL], []),
    "warning": ({"kind": str, "headline": str, "notes": [str]}, None),
    "revision": (int, 0),
    "holders": ({"revision": int, "holders": [_HOLDER], "unexplained": int}, None),
}


def write(path: Path, state: dict[str, Any]) -> None:
    """Replace the file in one step. Only its owner can read it."""
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=path.name, suffix=".tmp")
    try:
        with open(handle, "w", encoding="utf-8") as file:
            file.write(json.dumps({"version": VERSION, **state}))
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def read(path: Path) -> dict[str, Any] | None:
    """The parts of the file that this version understands; None if it cannot be read at all."""
    try:
        with open(path, encoding="utf-8") as file:
            found = json.loads(file.read(_LARGEST_FILE))
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(found, dict):
        return None
    state = {}
    for key, (shape, fallback) in _SHAPE.items():
        try:
            state[key] = _conform(found.get(key), shape)
        except TypeError:
            state[key] = fallback
    return state if state["pid"] and state["started"] else None


def _conform(value: Any, shape: Any) -> Any:
    if isinstance(shape, dict) and isinstance(value, dict):
        return {key: _conform(value.get(key), part) for key, part in shape.items()}
    if isinstance(shape, list) and isinstance(value, list):
        return [_conform(item, shape[0]) for item in value]
    if isinstance(shape, type | tuple) and isinstance(value, shape):
        return value
    raise TypeError(shape)
