"""What the cells' statements did that no variable shows: their imports and their assignments."""

import ast
import contextlib
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

from ..interpreter.libraries import is_users_module
from ..interpreter.objects import MISSING, is_a, own_attributes
from .archive import Index
from .module_places import is_imported
from .reducers import is_importable, name_of_module

Origin = tuple[str, ...]  # a module's name, and perhaps a name in the module

_EXTENSION = re.compile(r"run_line_magic\('(?:re)?load_ext', '([\w.]+)'")
_SETTER = re.compile(r"set|use$|use_|enable|disable|register|basicConfig|.*filter|update$|rc$")
# What is set under these names is kept by other means, or belongs to the one process.
_TAKEN_CARE_OF = re.compile(
    r"os\.environ|sys\.(path|std)|(numpy\.)?random\.|gc\.|jupyter_gpumem\.|"
    r"logging\.basicConfig|.*logging\.set_verbosity|"
    r"torch\.(cuda\.)?(set_device|set_rng_state|set_default_(dtype|device))$|"
    r"torch\.(autograd\.)?set_(grad_enabled|detect_anomaly|num_threads|printoptions)$|"
    r"torch\.(set_float32_matmul_precision|use_deterministic_algorithms)$|"
    r"torch\.backends\.(cuda\.enable_\w+_sdp|cudnn\.(enabled|benchmark|deterministic))$|"
    r"torch\.backends\..*(allow_\w+|fp32_precision)$"
)


_restored_from: list[Index] = []  # The cells that made these variables are not in the history.


def carry_over(index: Index) -> None:
    """The next keep must know what the kept cells did, although they never ran here."""
    if index not in _restored_from:
        _restored_from.append(index)


class CellCode:
    """Read from the cells that were run, against the variables as they are now."""

    def __init__(self, cells: Sequence[str], variables: dict[str, Any]) -> None:
        self._variables = variables
        self.submodules: list[str] = []  # as in `import a.b`, which binds only `a`
        self.origins: dict[str, Origin] = {}  # of the variables that an import has made
        self.assigned_attributes: set[str] = set()  # as in `frame.name = "train"`
        for index in _restored_from:
            self._take_over(index)
        nodes = list(_nodes(cells))
        for node in nodes:
            if isinstance(node, ast.Import):
                self._note_submodules([alias.name for alias in node.names])
            elif isinstance(node, ast.ImportFrom) and node.module in sys.modules:
                self._note_names(node.module, node.names)
            elif isinstance(node, ast.Attribute) and _is_assigned_from_outside(node):
                self.assigned_attributes.add(node.attr)
        for name, value in variables.items():
            if origin := origin_of(value):
                self.origins[name] = origin
        loaded = [name for cell in cells for name in _EXTENSION.findall(cell)]
        self.extensions = [name for name in dict.fromkeys(loaded) if "gpumem" not in name]
        self.changes_in_modules = dict(self._changes_in_modules(nodes))

    def _take_over(self, index: Index) -> None:
        self._note_submodules(index.submodules)
        self.assigned_attributes.update(index.assigned_attributes)
        for variable in index.variables:
            if is_imported(self._variables.get(variable.name, object()), variable.imported):
                self.origins[variable.name] = variable.imported

    def _note_submodules(self, names: list[str]) -> None:
        for name in names:
            if "." in name and name in sys.modules and name not in self.submodules:
                self.submodules.append(name)

    def _note_names(self, module: str, aliases: list[ast.alias]) -> None:
        if is_users_module(module):
            return
        contents = own_attributes(sys.modules[module])
        names = {alias.asname or alias.name: alias.name for alias in aliases}
        if "*" in names:
            names = {name: name for name in contents.keys() & self._variables.keys()}
        for variable, name in names.items():
            if self._variables.get(variable, MISSING) is contents.get(name):
                self.origins[variable] = module, name

    def _changes_in_modules(self, nodes: list[ast.AST]) -> Iterator[tuple[str, str]]:
        """Each by its full name, and as the cell has it. A library changes its own globals as it
        works, so comparing them with a fresh import cannot tell which changes were the user's."""
        for node in nodes:
            words = _changed_name(node)
            if not words or words[0] not in self.origins:
                continue
            origin = self.origins[words[0]]
            if isinstance(node, ast.Expr) and is_users_module(origin[0]):
                continue  # What a call has changed there is measured.
            full_name = ".".join([*origin, *words[1:]])
            if not _TAKEN_CARE_OF.match(full_name):
                yield full_name, ".".join(words)


def origin_of(value: Any) -> Origin | None:
    """Where a new process finds this module, class or function."""
    if is_a(value, ModuleType):
        module = own_attributes(value).get("__name__")
        # A package may put another object in its own place, as transformers does.
        if name_of_module(value) or (
            module in sys.modules and own_attributes(value).get("__file__")
        ):
            return (module,)
    if is_a(value, type, FunctionType) and is_importable(value):
        return value.__module__, value.__qualname__
    return None


def is_a_tools_name(name: str, cells: Iterable[str]) -> bool:
    """`torch.compile` adds globals of its own, and fails if it finds them there already."""
    if not name.startswith("__") or not name.strip("_"):
        return False
    was_restored = any(kept.name == name for index in _restored_from for kept in index.variables)
    return not was_restored and not any(name in cell for cell in cells)


def _nodes(cells: Iterable[str]) -> Iterator[ast.AST]:
    for cell in dict.fromkeys(cells):
        trees = []
        with (
            contextlib.suppress(SyntaxError, ValueError, RecursionError),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            trees.append(ast.parse(cell))
        for tree in trees:
            for node in ast.walk(tree):
                yield node
                # A decorator is called for its effect, as a statement is.
                yield from map(ast.Expr, getattr(node, "decorator_list", ()))


def _is_assigned_from_outside(node: ast.Attribute) -> bool:
    return isinstance(node.ctx, ast.Store) and _dotted_name(node)[:1] != ["self"]


def _changed_name(node: ast.AST) -> list[str]:
    """`a.b` in `a.b = 1`, in `a.b["c"] = 1`, and in the statement `a.b(1)` if it is a setter."""
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return _dotted_name(node)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        words = _dotted_name(node.value.func)
        if words and _SETTER.match(words[-1]) and words[-1] != "set_seed":
            return words
    return []


def _dotted_name(node: ast.expr) -> list[str]:
    """It ends before the first key, which could be a secret."""
    words: list[str] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute):
            words.insert(0, node.attr)
        else:
            words.clear()
        node = node.value
    return [node.id, *words] if isinstance(node, ast.Name) else []
