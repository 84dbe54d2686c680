"""Which of a file's variables a restore reads, given those that exist."""

from dataclasses import dataclass, field

from ..holders.roots import RootProvider
from . import module_places, module_restore
from .archive import Index, Variable
from .reader import Earlier


@dataclass
class Selection:
    """Values inside modules count as variables here."""

    wanted: list[Variable] = field(default_factory=list)
    present: list[Variable] = field(default_factory=list)  # from an earlier restore
    in_the_way: list[Variable] = field(default_factory=list)


def select(index: Index, roots: RootProvider, earlier: Earlier, replace: bool) -> Selection:
    selection = Selection()
    existing = set(roots.variable_names())
    for variable in index.variables:
        if variable.name not in existing:
            selection.wanted.append(variable)
        elif module_places.is_imported(roots.namespace[variable.name], variable.imported):
            continue
        elif replace:
            selection.wanted.append(variable)
        elif variable.name in earlier.names:
            selection.present.append(variable)
        else:
            selection.in_the_way.append(variable)
    values = [value for value in index.module_values if value.name not in earlier.names]
    changed = module_restore.changed_here(values, roots)
    for value in values:
        if value not in changed or replace:
            selection.wanted.append(value)
        elif value.is_users:  # A library's own state is left as this process has made it.
            selection.in_the_way.append(value)
    return selection
