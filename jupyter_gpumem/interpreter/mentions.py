"""List the globals, modules and attributes that compiled code mentions."""

import dis
import inspect
import weakref
from dataclasses import dataclass, field
from types import CodeType

_VARIABLE_READS = frozenset(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"))
_ATTRIBUTE_READS = frozenset(("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"))
_IMPORT_FUNCTIONS = frozenset(("__import__", "import_module"))


@dataclass
class Mentions:
    """The names that some code uses, including the functions and classes that it defines."""

    variables: set[str] = field(default_factory=set)  # These are globals or builtins.
    modules: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)

    def add(self, other: "Mentions") -> None:
        self.variables |= other.variables
        self.modules |= other.modules
        self.attributes |= other.attributes


_known: "weakref.WeakKeyDictionary[CodeType, Mentions]" = weakref.WeakKeyDictionary()


def of_function(code: CodeType) -> Mentions:
    """Return `of_code(code)`, which is remembered for as long as the code lives."""
    if code not in _known:
        _known[code] = of_code(code)
    return _known[code]


def of_code(code: CodeType, with_functions: bool = True) -> Mentions:
    """Read the names from the bytecode. `with_functions` includes the body of each `def`."""
    mentions = Mentions()
    for instruction in dis.get_instructions(code):
        if instruction.opname in _VARIABLE_READS:
            mentions.variables.add(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            mentions.modules.add(instruction.argval)
        elif instruction.opname in _ATTRIBUTE_READS:
            mentions.attributes.add(instruction.argval)

    # In code that calls an import function, any string may be the name of a module.
    imports_by_name = not _IMPORT_FUNCTIONS.isdisjoint(code.co_names)
    for constant in code.co_consts:
        if type(constant) is CodeType:
            if with_functions or not _is_a_def(constant):
                mentions.add(of_code(constant, with_functions))
        elif type(constant) is str and imports_by_name:
            mentions.modules.add(constant)
    return mentions


def _is_a_def(code: CodeType) -> bool:
    """Tell a `def` from a class body, a lambda or a comprehension, which may run right away."""
    return bool(code.co_flags & inspect.CO_OPTIMIZED) and not code.co_name.startswith("<")
