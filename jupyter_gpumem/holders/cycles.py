"""Name garbage by what keeps it from being freed: the objects that refer to each other."""

import sys
import types
from typing import Any

from ..interpreter.objects import class_name, is_a, package_of
from .snapshot import HeapSnapshot


def makers_of_cycles(snapshot: HeapSnapshot, garbage: list[int]) -> list[str]:
    """The user's own classes and functions, and then one of each library's."""
    graph = snapshot.graph
    # The object that the others refer back to, such as a trainer, has the most parents.
    nodes = sorted(graph.on_cycles(set(garbage)), key=lambda node: -len(graph.parents[node]))
    theirs: dict[str, None] = {}
    libraries: dict[str, str] = {}
    for node in nodes:
        package, name = _maker(snapshot.object(node))
        if package == "__main__":
            theirs[name] = None
        elif package and package not in sys.stdlib_module_names:
            libraries.setdefault(package, f"{package}'s {name}")
    return [*list(theirs)[:2], *libraries.values()]


def _maker(value: Any) -> tuple[str, str]:
    """The package and the name of an object's class, or of a frame's or a closure's function."""
    if type(value) is types.FrameType:
        module, name = value.f_globals.get("__name__"), f"{value.f_code.co_name}()"
    elif type(value) is types.FunctionType:
        module, name = value.__module__, f"{value.__name__}()"
    else:
        cls = value if is_a(value, type) else type(value)
        module, name = package_of(cls), class_name(cls)
    return (module if type(module) is str else "").partition(".")[0], name
