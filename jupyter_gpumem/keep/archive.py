"""The file's format. Every later release must open it, so only add to it: see `docs/keeping.md`."""

import json
import zipfile
from pathlib import Path
from typing import IO

import msgspec

from ..errors import GpumemError, first_line

FORMAT, VERSION = "jupyter-gpumem variables", 2
PROTOCOL = 5  # of pickle
INDEX, PROCESS_STATE = "index.json", "process"
DAMAGE = (zipfile.BadZipFile, EOFError, OSError, KeyError, ValueError, NotImplementedError)


class Storage(msgspec.Struct, frozen=True):
    """Its data is the member `storages/N`."""

    bytes: int
    card: int | None = None  # None for the host
    offloaded_from: int | None = None
    was_parked: bool = False


class Variable(msgspec.Struct, frozen=True):
    """Its value is one item of the list that is pickled in `parts/N`."""

    name: str
    part: int
    item: int
    parts: tuple[int, ...] = ()  # all that it leads to
    storages: tuple[int, ...] = ()
    imported: tuple[str, ...] = ()  # if it is that: a module's name, and a name in the module


class ModuleValue(Variable, frozen=True):
    """What had changed inside a module. Its name is the module's, a dot, and `attribute`."""

    module: str = ""
    attribute: str = ""
    refills: bool = False  # It is the contents of the object that is there, and no new object.
    replaces: tuple[str, ...] = ()  # the digests of the values that it overwrites with no loss
    is_users: bool = False  # The module is no library's.


class Index(msgspec.Struct, frozen=True):
    """All that can be known without unpickling."""

    format: str
    version: int
    python: str
    torch: str | None
    variables: list[Variable]
    storages: list[Storage]
    lost: dict[str, str] = {}  # the reason for each variable that is not here, or is unchecked
    submodules: list[str] = []  # as in `import a.b`, which binds only `a`
    import_path: list[tuple[int, str]] = []  # the user's folders, and their places in `sys.path`
    folder: str = ""  # the working one
    host: str = ""
    mask: str | None = None  # CUDA_VISIBLE_DEVICES
    order: str | None = None  # CUDA_DEVICE_ORDER
    # Version 1 ends here.
    notebook: str | None = None
    gpus: list[str | None] = []  # the UUID of each card, by its number in `storages`
    module_values: list[ModuleValue] = []
    assigned_attributes: list[str] = []  # the names that cells had set on any object
    not_kept: list[str] = []  # what the cells had changed inside libraries


class _Header(msgspec.Struct):
    format: str
    version: int


def part_name(number: int) -> str:
    return f"parts/{number}"


def storage_name(number: int) -> str:
    return f"storages/{number}"


def write_index(file: zipfile.ZipFile, index: Index) -> None:
    """A path may have bytes that are not UTF-8, which only the standard encoder takes."""
    file.writestr(INDEX, json.dumps(msgspec.to_builtins(index)))


def open_to_read(file: IO[bytes], path: Path) -> tuple[zipfile.ZipFile, Index]:
    if file.read(2) != b"PK":
        raise GpumemError(f"{path} is no file of kept variables, or its start is damaged.")
    try:
        archive = zipfile.ZipFile(file)
        if INDEX not in archive.namelist():
            raise GpumemError(f"{path} is no file of kept variables: it has no {INDEX}.")
        fields = json.loads(archive.read(INDEX))
        header = msgspec.convert(fields, _Header)
        if header.format != FORMAT:
            raise GpumemError(f"{path} is no file of kept variables.")
        if header.version > VERSION:
            raise GpumemError(
                f"{path} is in version {header.version} of the format, and this jupyter-gpumem "
                f"reads up to version {VERSION}. Upgrade it."
            )
        return archive, msgspec.convert(fields, Index)
    except (*DAMAGE, RuntimeError, msgspec.DecodeError) as error:
        raise GpumemError(f"{path} is damaged or cut short: {first_line(error)}") from None
