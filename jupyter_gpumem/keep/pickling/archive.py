"""The format of the file, which is a zip archive. `docs/reference/keeping.md` lists its members.

Every later release must open today's files. So add fields, and never rename or remove one.
"""

import json
import zipfile
from pathlib import Path
from typing import IO

import msgspec

from ...errors import GpumemError, first_line

FORMAT = "jupyter-gpumem variables"
VERSION = 2
PICKLE_PROTOCOL = 5
INDEX = "index.json"
PROCESS_STATE = "process"

# `zipfile` raises any of these when it reads a damaged file.
DAMAGE = (zipfile.BadZipFile, EOFError, OSError, KeyError, ValueError, NotImplementedError)


class Storage(msgspec.Struct, frozen=True):
    """A tensor's storage or a large array. Its data is the member `storages/N`."""

    bytes: int
    card: int | None = None  # This is the GPU's number, or None for CPU RAM.
    offloaded_from: int | None = None
    was_parked: bool = False


class Variable(msgspec.Struct, frozen=True):
    """A variable, whose value is one item of the list that is pickled in `parts/N`."""

    name: str
    part: int
    item: int
    # The value refers to these parts and storages, directly or not.
    parts: tuple[int, ...] = ()
    storages: tuple[int, ...] = ()
    # An imported value has its module's name here, and perhaps its name in that module.
    imported: tuple[str, ...] = ()


class ModuleValue(Variable, frozen=True):
    """A value that had changed inside a module. Its name is `module.attribute`."""

    module: str = ""
    attribute: str = ""
    refills: bool = False  # If so, the kept value is the contents of the module's own object.
    replaces: tuple[str, ...] = ()  # A value with one of these digests may be overwritten.
    is_users: bool = False  # If so, the module is the user's and not a library's.


class Index(msgspec.Struct, frozen=True):
    """Everything that can be known about a file without unpickling it."""

    format: str
    version: int
    python: str
    torch: str | None
    variables: list[Variable]
    storages: list[Storage]
    lost: dict[str, str] = {}  # Each lost or unchecked variable has its reason here.
    submodules: list[str] = []  # `import a.b` binds only `a`, so `a.b` is listed here.
    import_path: list[tuple[int, str]] = []  # Each of the user's folders has its `sys.path` index.
    folder: str = ""  # This was the working folder.
    host: str = ""
    mask: str | None = None  # This was CUDA_VISIBLE_DEVICES.
    order: str | None = None  # This was CUDA_DEVICE_ORDER.
    # Version 1 ends here.
    notebook: str | None = None
    gpus: list[str | None] = []  # These are UUIDs, in the order of the GPUs' numbers.
    module_values: list[ModuleValue] = []
    assigned_attributes: list[str] = []  # Cells had assigned these attributes, on any object.
    not_kept: list[str] = []  # Cells had made these changes inside libraries.


class _Header(msgspec.Struct):
    format: str
    version: int


def part_name(number: int) -> str:
    return f"parts/{number}"


def storage_name(number: int) -> str:
    return f"storages/{number}"


def names_with_imports_last(variables: list[Variable]) -> tuple[str, ...]:
    """Return the names in the order for a report, which may show only the first few."""
    in_order = sorted(variables, key=lambda variable: bool(variable.imported))
    return tuple(variable.name for variable in in_order)


def write_index(file: zipfile.ZipFile, index: Index) -> None:
    # A path may have bytes that are not UTF-8, which msgspec's encoder refuses.
    file.writestr(INDEX, json.dumps(msgspec.to_builtins(index)))


def open_to_read(file: IO[bytes], path: Path) -> tuple[zipfile.ZipFile, Index]:
    not_ours = f"{path} is not a file of kept variables"
    if file.read(2) != b"PK":
        raise GpumemError(f"{not_ours}, or its start is damaged.")
    try:
        archive = zipfile.ZipFile(file)
        if INDEX not in archive.namelist():
            raise GpumemError(f"{not_ours}: it has no {INDEX}.")
        fields = json.loads(archive.read(INDEX))
        header = msgspec.convert(fields, _Header)
        if header.format != FORMAT:
            raise GpumemError(f"{not_ours}.")
        if header.version > VERSION:
            raise GpumemError(
                f"{path} is in version {header.version} of the format, and this jupyter-gpumem "
                f"reads only up to version {VERSION}. Upgrade jupyter-gpumem to restore it."
            )
        return archive, msgspec.convert(fields, Index)
    except (*DAMAGE, RuntimeError, msgspec.DecodeError) as error:
        raise GpumemError(f"{path} is damaged or cut short: {first_line(error)}") from None
