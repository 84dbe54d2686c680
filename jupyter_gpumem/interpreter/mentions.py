"""The names that compiled code mentions."""

import dis
import inspect
import weakref
from dataclasses import dataclass, field
from types import CodeType

_LOAD_NAMES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS = {dis.opmap[name] for name in _LOAD_NAMES if name in dis.opmap}
_ATTRIBUTE_NAMES = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_ATTRIBUTES = {dis.opmap[name] for name in _ATTRIBUTE_NAMES if name in dis.opmap}
_IMPORT = dis.opmap["IMPORT_NAME"]
_IMPORTERS = frozenset(("__import__", "import_module"))


@dataclass
class Mentions:
    """What some code refers to, with the functions and classes that it defines."""

    variables: set[str] = field(default_factory=set)  # It reads these globals or builtins.
    modules: set[str] = field(default_factory=set)  # It imports these.
    attributes: set[str] = field(default_factory=set)

    def add(self, other: "Mentions") -> None:
        self.variables |= other.variables
        self.modules |= other.modules
        self.attributes |= other.attributes


_known: "weakref.WeakKeyDictionary[CodeType, Mentions]" = weakref.WeakKeyDictionary()


def of_function(code: CodeType) -> Mentions:
    if code not in _known:
        _known[code] = of_code(code)
    return _known[code]


def of_code(code: CodeType, with_functions: bool = True) -> Mentions:
    """Without functions, it is only what defining them would use."""
    found = Mentions()
    for instruction in dis.get_instructions(code):
        if instruction.opcode in _LOADS:
            found.variables.add(instruction.argval)
        elif instruction.opcode == _IMPORT:
            found.modules.add(instruction.argval)
        elif instruction.opcode in _ATTRIBUTES:
            found.attributes.add(instruction.argval)
    for constant in code.co_consts:
        if type(constant) is CodeType and (with_functions or not _is_a_def(constant)):
            found.add(of_code(constant, with_functions))
        elif type(constant) is str and not _IMPORTERS.isdisjoint(code.co_names):
            found.modules.add(constant)
    return found


def _is_a_def(code: CodeType) -> bool:
    """A class's body, a lambda and a comprehension may all run at once."""
    return bool(code.co_flags & inspect.CO_OPTIMIZED) and not code.co_name.startswith("<")
