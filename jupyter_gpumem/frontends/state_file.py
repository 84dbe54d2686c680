"""The file through which a kernel tells the server about itself, beside its connection file.

Kernel and server are upgraded apart. A later version may add keys, and never changes one's
meaning, so a reader takes the keys that it knows and validates each by itself.
"""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any, TypedDict

import msgspec

VERSION = 1
SUFFIX = ".gpumem"
_LARGEST_FILE = 4 * 2**20


class _Use(TypedDict):
    number: int
    uuid: str | None
    name: str
    total: int
    allocated: int | None
    reserved: int | None
    has_context: bool | None


class _CellDevice(TypedDict):
    index: int
    allocated_delta: int
    peak: int | None


class _Cell(TypedDict):
    count: int | None
    cell_id: str | None
    title: str
    ok: bool
    devices: list[_CellDevice]


class _Warning(TypedDict):
    kind: str
    headline: str
    notes: list[str]


class _Holder(TypedDict):
    path: str
    description: str
    advice: str
    bytes: int
    fix: str | None
    frees: int | None
    origin: int | None
    shared_with: list[str]
    device: int


class _HoldersAsReleased(TypedDict):
    revision: int
    holders: list[_Holder]
    unexplained: int


class _Holders(_HoldersAsReleased, total=False):
    complete: bool


class _Account(TypedDict):
    uuid: str | None
    total: int | None
    allocated: int | None
    cached: int | None
    overhead: int | None
    other_processes: int | None
    driver: int | None
    unattributed: int | None
    free: int | None
    notes: list[str]


class _Diagnosis(TypedDict):
    cell: int | None
    summary: str
    remedy: str
    code: str | None


_KEYS: dict[str, tuple[Any, Any]] = {  # each key's type, and what stands in for a bad value
    "version": (int, None),
    "pid": (int, None),
    "started": (float, None),
    "nvml_pid": (int, None),
    "notice": (str, None),
    "uses": (list[_Use], []),
    "cells": (list[_Cell], []),
    "warning": (_Warning, None),
    "revision": (int, 0),
    "holders": (_Holders, None),
    "written": (float, 0.0),
    "accounts": (list[_Account], []),  # each from one moment
    "running": (bool, False),
    "parked": (int, 0),
    "has_kept": (bool, False),  # variables are waiting for `restore`
    "diagnosis": (_Diagnosis, None),
    "requests": (list[str], []),  # those that the kernel answers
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
            found = msgspec.convert(json.loads(file.read(_LARGEST_FILE)), dict[str, Any])
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        return None
    state = {}
    for key, (expected, fallback) in _KEYS.items():
        try:
            state[key] = msgspec.convert(found.get(key), expected)
        except msgspec.ValidationError:
            state[key] = fallback
    return state if state["pid"] and state["started"] else None
