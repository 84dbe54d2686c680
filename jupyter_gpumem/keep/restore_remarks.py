"""What the user must know of a restore, beyond which variables came back."""

import platform
from collections.abc import Container, Iterable, Iterator

from ..machine.torch_build import installed_build
from ..units import listed
from .archive import Index, ModuleValue, Variable

_MOST_NAMES = 30


def other_versions(index: Index) -> str:
    """The end of a reason why a variable did not load."""
    build = installed_build()
    versions = {
        "Python": (index.python, platform.python_version()),
        "PyTorch": (index.torch, build.version if build else "none"),
    }
    changes = []
    for name, (then, now) in versions.items():
        if then and then.split(".")[:2] != now.split(".")[:2]:
            changes.append(f"{name} {then}, and this is {now}")
    return f" (it was kept with {'; '.join(changes)})" if changes else ""


def on_modules(restored: list[Variable]) -> Iterator[str]:
    values = [value for value in restored if isinstance(value, ModuleValue)]
    names = [value.name for value in values if value.is_users]
    if names:
        yield f"Also restored, inside your modules: {_as_code(names)}."


def on_losses(index: Index, restored: list[Variable], existing: Container[str]) -> Iterator[str]:
    names = {variable.name for variable in restored}
    unchecked = [name for name in index.lost if name in names]
    gone = [name for name in index.lost if name not in names and name not in existing]
    if unchecked:
        yield f"These could not be checked when they were kept: {_as_code(unchecked)}."
    if gone:
        yield f"These could not be kept, and must be made again: {_as_code(gone)}."


def on_skipped_ties(restored: list[Variable], in_the_way: list[Variable]) -> Iterator[str]:
    skipped_storages = {storage for variable in in_the_way for storage in variable.storages}
    tied = [
        variable.name for variable in restored if skipped_storages.intersection(variable.storages)
    ]
    if tied:
        yield (
            f"These have the kept tensors of a skipped variable, and not those of the one that "
            f"exists: {_as_code(tied)}."
        )


def on_copies(present: list[Variable], parts_read: set[int], replace: str) -> Iterator[str]:
    """`replace` is the command that reads the whole file anew."""
    names = [variable.name for variable in present if not parts_read.isdisjoint(variable.parts)]
    if names:
        yield (
            f"These have their own copies of what they shared with {_as_code(names)}. To have "
            f"them share again, run {replace}."
        )


def _as_code(names: Iterable[str]) -> str:
    return listed([f"`{name}`" for name in names], _MOST_NAMES)
