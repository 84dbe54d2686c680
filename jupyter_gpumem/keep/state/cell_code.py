"""Read from the cells' source what no variable shows: imports, and changes inside modules."""

import ast
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

from ...interpreter.libraries import is_users_module
from ...interpreter.objects import MISSING, is_a, own_attributes
from ..pickling.archive import Index
from ..pickling.values import is_importable, is_imported, name_of_module

Origin = tuple[str, ...]  # It has a module's name, and perhaps a name in that module.

_LOAD_EXTENSION = re.compile(r"run_line_magic\('(?:re)?load_ext', '([\w.]+)'")
_SETTER = re.compile(r"set|use$|use_|enable|disable|register|basicConfig|.*filter|update$|rc$")
# What is set under these names is kept by other means, or means nothing to the next process.
_NOT_WORTH_REPORTING = re.compile(
    r"os\.environ|sys\.(path|std)|(numpy\.)?random\.|gc\.|jupyter_gpumem\.|"
    r"logging\.basicConfig|.*logging\.set_verbosity|"
    r"torch\.(cuda\.)?(set_device|set_rng_state|set_default_(dtype|device))$|"
    r"torch\.(autograd\.)?set_(grad_enabled|detect_anomaly|num_threads|printoptions)$|"
    r"torch\.(set_float32_matmul_precision|use_deterministic_algorithms)$|"
    r"torch\.backends\.(cuda\.enable_\w+_sdp|cudnn\.(enabled|benchmark|deterministic))$|"
    r"torch\.backends\..*(allow_\w+|fp32_precision)$"
)

_restored_indexes: list[Index] = []


def carry_over(index: Index) -> None:
    """Tell the next keep what a restored file's cells did, since they are not in this history."""
    if index not in _restored_indexes:
        _restored_indexes.append(index)


class CellCode:
    """What the cells that were run have done, checked against the variables as they are now."""

    def __init__(self, cells: Sequence[str], variables: dict[str, Any]) -> None:
        self._variables = variables
        self.submodules: list[str] = []  # `import a.b` binds only `a`, so `a.b` is listed here.
        self.origins: dict[str, Origin] = {}  # An import has made each of these variables.
        self.assigned_attributes: set[str] = set()  # `frame.name = "train"` adds "name".
        self.changes_in_modules: dict[str, str] = {}  # Each full name maps to the name as typed.
        self.extensions = _loaded_extensions(cells)

        for index in _restored_indexes:
            self._take_over(index)
        nodes = list(_nodes(cells))
        for node in nodes:
            if isinstance(node, ast.Import):
                self._note_submodules([alias.name for alias in node.names])
            elif isinstance(node, ast.ImportFrom) and node.module in sys.modules:
                self._note_imported_names(node.module, node.names)
            elif isinstance(node, ast.Attribute) and _is_assigned_from_outside(node):
                self.assigned_attributes.add(node.attr)
        for name, value in variables.items():
            origin = _origin_of(value)
            if origin:
                self.origins[name] = origin
        for node in nodes:
            self._note_change_in_a_module(node)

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

    def _note_imported_names(self, module: str, aliases: list[ast.alias]) -> None:
        if is_users_module(module):
            return
        contents = own_attributes(sys.modules[module])
        names = {alias.asname or alias.name: alias.name for alias in aliases}
        if "*" in names:
            names = {name: name for name in contents.keys() & self._variables.keys()}
        for variable, name in names.items():
            if self._variables.get(variable, MISSING) is contents.get(name):
                self.origins[variable] = (module, name)

    def _note_change_in_a_module(self, node: ast.AST) -> None:
        """Note an assignment to something imported, or a call of its setter.

        A library changes its own globals as it works. So a comparison with a fresh import cannot
        tell which changes were the user's, and only the source can.
        """
        words = _changed_name(node)
        if not words or words[0] not in self.origins:
            return
        origin = self.origins[words[0]]
        if isinstance(node, ast.Expr) and is_users_module(origin[0]):
            return  # What a call has changed in the user's own module is measured.
        full_name = ".".join([*origin, *words[1:]])
        if not _NOT_WORTH_REPORTING.match(full_name):
            self.changes_in_modules[full_name] = ".".join(words)


def was_added_by_a_tool(name: str, cells: Iterable[str]) -> bool:
    """Whether a global is one that the user never made.

    `torch.compile` adds globals of its own, and fails if it finds them there already.
    """
    if not name.startswith("__") or not name.strip("_"):
        return False
    for index in _restored_indexes:
        if any(variable.name == name for variable in index.variables):
            return False
    return not any(name in cell for cell in cells)


def _origin_of(value: Any) -> Origin | None:
    """Return where a new process will find this module, class or function."""
    if is_a(value, ModuleType):
        attributes = own_attributes(value)
        name = attributes.get("__name__")
        # A package may put another object in its own place in `sys.modules`, as transformers does.
        was_replaced = name in sys.modules and attributes.get("__file__")
        if name_of_module(value) or was_replaced:
            return (name,)
    if is_a(value, type, FunctionType) and is_importable(value):
        return value.__module__, value.__qualname__
    return None


def _loaded_extensions(cells: Iterable[str]) -> list[str]:
    names = []
    for cell in cells:
        for name in _LOAD_EXTENSION.findall(cell):
            if "gpumem" not in name and name not in names:
                names.append(name)
    return names


def _nodes(cells: Iterable[str]) -> Iterator[ast.AST]:
    for cell in dict.fromkeys(cells):
        tree = _parse(cell)
        if tree is None:
            continue
        for node in ast.walk(tree):
            yield node
            # A decorator is called for its effect, so it counts as a statement.
            for decorator in getattr(node, "decorator_list", ()):
                yield ast.Expr(decorator)


def _parse(cell: str) -> ast.Module | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse(cell)
        except (SyntaxError, ValueError, RecursionError):
            return None


def _is_assigned_from_outside(node: ast.Attribute) -> bool:
    return isinstance(node.ctx, ast.Store) and _dotted_name(node)[:1] != ["self"]


def _changed_name(node: ast.AST) -> list[str]:
    """Return `a.b` for `a.b = 1`, for `a.b["c"] = 1`, and for `a.b(1)` if `b` names a setter."""
    if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
        return _dotted_name(node)
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        words = _dotted_name(node.value.func)
        if words and _SETTER.match(words[-1]) and words[-1] != "set_seed":
            return words
    return []


def _dotted_name(node: ast.expr) -> list[str]:
    """Return the words of a name such as `a.b`. They end before any key, which may be a secret."""
    words: list[str] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute):
            words.insert(0, node.attr)
        else:
            words.clear()
        node = node.value
    if isinstance(node, ast.Name):
        return [node.id, *words]
    return []
