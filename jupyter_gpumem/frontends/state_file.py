"""The file in which a kernel describes itself to the server. It lies beside the connection file.

The kernel and the server can have different versions of this package. The server reads what it
understands of a newer file. For an older file, the sidebar asks the user to upgrade the kernel.
"""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any, TypeVar

import msgspec

# Raise this when the sidebar needs a key, or an answer to a request, that earlier kernels lack.
VERSION = 2
SUFFIX = ".gpumem"
_MAX_FILE_SIZE = 4 * 2**20

Schema = TypeVar("Schema")


class Use(msgspec.Struct):
    """PyTorch's own figures for one GPU."""

    number: int
    uuid: str | None
    name: str
    total: int
    allocated: int | None
    reserved: int | None
    has_context: bool | None


class Account(msgspec.Struct):
    """Where one GPU's memory is. All of these figures were read at the same moment."""

    uuid: str | None
    total: int | None
    allocated: int | None
    cached: int | None
    overhead: int | None
    other_processes: int | None
    driver: int | None
    unattributed: int | None
    free: int | None
    notes: tuple[str, ...]


class CellDevice(msgspec.Struct):
    index: int
    allocated_delta: int
    peak: int | None


class Cell(msgspec.Struct):
    count: int | None
    cell_id: str | None
    title: str
    ok: bool
    devices: list[CellDevice]


class Alert(msgspec.Struct):
    kind: str
    headline: str
    notes: list[str]


class Holder(msgspec.Struct):
    path: str
    description: str
    advice: str
    bytes: int
    fix: str | None
    frees: int | None
    origin: int | None
    shared_with: list[str]
    device: int


class Holders(msgspec.Struct):
    revision: int  # The state had this revision when the search was made.
    holders: list[Holder]
    unexplained: int
    complete: bool


class Diagnosis(msgspec.Struct):
    cell: int | None
    cell_id: str | None
    summary: str
    remedy: str
    can_be_fixed: bool


class SidebarState(msgspec.Struct, kw_only=True):
    """The server passes these keys on to the sidebar unchanged."""

    notice: str | None = None
    cells: list[Cell] = msgspec.field(default_factory=list)
    warning: Alert | None = None
    revision: int = 0  # This rises whenever the holders may have changed.
    holders: Holders | None = None
    diagnosis: Diagnosis | None = None


class State(SidebarState, kw_only=True):
    """The whole file. It has sizes and names, and no values of the user's."""

    version: int = 0
    pid: int
    started: float  # The process began at this time, so a reused pid can be told apart.
    written: float = 0.0
    nvml_pid: int | None = None  # In a container, NVML lists the process under another pid.
    kept_folder: str | None = None
    running: bool = False
    parked: int = 0
    spilled: int = 0
    uses: list[Use] = msgspec.field(default_factory=list)
    accounts: list[Account] = msgspec.field(default_factory=list)


def from_result(result: object, schema: type[Schema]) -> Schema:
    """Copy those attributes of a result that the schema names."""
    return msgspec.convert(result, schema, from_attributes=True)


def write(path: Path, state: State) -> None:
    """Replace the file in one step. Only its owner can read it."""
    # msgspec's own encoder rejects the lone surrogates that a cell's text can contain.
    contents = json.dumps(msgspec.to_builtins(state))
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=path.name, suffix=".tmp")
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(contents)
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)


def read(path: Path) -> State | None:
    """Return what this version understands of the file, or None if it is missing or damaged."""
    try:
        with open(path, encoding="utf-8") as file:
            contents = json.loads(file.read(_MAX_FILE_SIZE))
        fields = _valid_fields(msgspec.convert(contents, dict[str, Any]))
    except (OSError, ValueError, RecursionError, msgspec.ValidationError):
        return None
    if not fields.get("pid") or not fields.get("started"):
        return None
    return State(**fields)


def _valid_fields(contents: dict[str, Any]) -> dict[str, Any]:
    """Validate each key by itself, so that one that a newer kernel has changed costs no other."""
    fields = {}
    for field in msgspec.structs.fields(State):
        with contextlib.suppress(KeyError, msgspec.ValidationError):
            fields[field.name] = msgspec.convert(contents[field.name], field.type)
    return fields
