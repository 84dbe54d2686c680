"""Retention paths: a chain of references in the user's own words, like `runs['best'].model`."""

import functools
import gc
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..interpreter.frame_locals import local_variables
from ..interpreter.objects import attributes, class_name, is_a, own_attributes, sequence_items
from .expressions import CodeWriter, literal
from .kinds import Kind
from .members import LONGEST_KEY_SHOWN, MODULE_REGISTRIES
from .roots import Root, Source
from .snapshot import HeapSnapshot

_INTERNALS = (*MODULE_REGISTRIES, "__dict__", "__globals__", "__closure__")
_FRAME_OF = {
    id(types.GeneratorType): "gi_frame",
    id(types.CoroutineType): "cr_frame",
    id(types.AsyncGeneratorType): "ag_frame",
}
_CALLBACKS = (types.FunctionType, types.MethodType, functools.partial)
_MOST_WORDS_SHOWN = 8


class RetentionPath(NamedTuple):
    """How a root leads to one node."""

    words: tuple[str, ...]
    node: int
    parent: int  # the node before it
    code: str | None = None  # an expression that gives its object
    removal: str | None = None  # a statement that takes it out of a dict, a module or a class
    attribute: str | None = None  # the name of the last step, if that is an attribute

    @property
    def is_internal(self) -> bool:
        """Whether it ends at a container that the interpreter or `nn.Module` keeps for itself."""
        return self.attribute in _INTERNALS

    @property
    def text(self) -> str:
        if len(self.words) > _MOST_WORDS_SHOWN:
            return "".join((*self.words[:3], " … ", *self.words[-3:]))
        return "".join(self.words)


def retention_paths(
    snapshot: HeapSnapshot, root: Root, chain: Sequence[int]
) -> list[RetentionPath]:
    """The path to each node of the chain that a person could name, shortest first."""
    return _PathBuilder(snapshot, root).build(chain)


def without_internals(snapshot: HeapSnapshot, paths: list[RetentionPath]) -> list[RetentionPath]:
    """Drop the longest paths while they end inside the interpreter or `nn.Module`."""
    end = len(paths)
    while end > 1:
        last = paths[end - 1]
        if not last.is_internal and not _is_frame(snapshot.object(last.node)):
            break
        end -= 1
    return paths[:end]


class _PathBuilder:
    def __init__(self, snapshot: HeapSnapshot, root: Root) -> None:
        self._snapshot, self._root = snapshot, root
        self._writer = CodeWriter(snapshot.namespace)
        self._paths: list[RetentionPath] = []

    def build(self, chain: Sequence[int]) -> list[RetentionPath]:
        root, code = self._root, self._writer.root(self._root)
        if root.source is Source.NATIVE:  # start at a callback, past C code's own containers
            is_callback = [is_a(self._snapshot.object(node), *_CALLBACKS) for node in chain]
            chain = chain[is_callback.index(True) :] if any(is_callback) else chain
        if root.source is Source.LIBRARY:  # the root itself is the module or class
            owner, parent = root.subject, id(root)
        else:
            owner, parent, chain = self._snapshot.object(chain[0]), chain[0], chain[1:]
        label = root.label or _label_for_unnamed(owner)
        self._paths = [RetentionPath((label,), parent, id(root), code)]
        for node in chain:
            child = self._snapshot.object(node)
            if node == chain[-1] or not _is_transparent(owner, child):
                self._paths.append(self._extend(owner, child, parent))
                owner = child
            parent = node
        return self._paths

    def _extend(self, owner: Any, child: Any, parent: int) -> RetentionPath:
        last, writer = self._paths[-1], self._writer
        words, code, removal, name = last.words, None, None, None
        if local := _local_name(owner, child):
            # The way through tracebacks and frames says nothing to a reader.
            words = (*without_internals(self._snapshot, self._paths)[-1].words, f" → {local}")
        elif self._snapshot.index.gradient_of.get(id(child)) == id(owner):
            words += (".grad",)
        elif is_a(owner, dict) and (keys := _keys_of(owner, child)):
            words = self._words_for_key(owner, keys[0])
            code = writer.item(last.code, owner, keys[0], child)
            if code and last.attribute in MODULE_REGISTRIES:
                module = self._paths[-2]
                as_a_layer = writer.layer(module.code, self._snapshot.object(module.node), keys[0])
                code = as_a_layer or code
            removal = None if last.is_internal else writer.item_removal(code, owner)
        elif (position := self._position_in(owner, child)) is not None:
            words = self._words_for_position(owner, position)
            code = writer.item(last.code, owner, position, child)
        elif name := _attribute_name(owner, child):
            words = self._words_for_attribute(owner, name)
            code = writer.attribute(last.code, owner, name, child)
            removal = code and writer.attribute_removal(last.code, owner, name)
        if len(words) > 3 * _MOST_WORDS_SHOWN:  # the middle is not shown anyway
            words = words[:_MOST_WORDS_SHOWN] + words[-_MOST_WORDS_SHOWN:]
        return RetentionPath(words, id(child), parent, code, removal, name)

    def _words_for_key(self, owner: Any, key: object) -> tuple[str, ...]:
        words, attribute = self._paths[-1].words, self._paths[-1].attribute
        if type(key) is str:
            if attribute == "__globals__":
                return (*words[:-1], f" → the global {key}")
            if attribute in MODULE_REGISTRIES:
                return (*words[:-1], f"[{key}]" if key.isdigit() else f".{key}")
            if owner is self._root.subject or dict.__contains__(owner, "__builtins__"):
                return self._words_for_attribute(owner, key)
        written = literal(key)
        is_shown = written is not None and len(written) <= LONGEST_KEY_SHOWN
        return (*words, f"[{written}]" if is_shown else "[…]")

    def _words_for_position(self, owner: Any, position: int) -> tuple[str, ...]:
        words = self._paths[-1].words
        if self._paths[-1].attribute == "__closure__":
            function = self._snapshot.object(self._paths[-2].node)
            if type(function) is types.FunctionType:
                return (*words[:-1], f" → {function.__code__.co_freevars[position]}")
        return (*words, f"[{position}]")

    def _words_for_attribute(self, owner: Any, name: str) -> tuple[str, ...]:
        words = self._paths[-1].words
        if type(owner) is types.CellType:
            return words
        is_hidden = self._root.source is Source.HIDDEN
        is_scripts_global = is_hidden and is_a(owner, types.ModuleType, dict)
        return (*words, f" → {name}" if is_scripts_global else f".{name}")

    def _position_in(self, owner: Any, child: object) -> int | None:
        is_array = self._snapshot.kinds.of(owner) is Kind.ARRAY
        items = self._snapshot.kinds.held_by_array(owner) if is_array else sequence_items(owner)
        return next((position for position, item in enumerate(items) if item is child), None)


def _is_frame(value: object) -> bool:
    return type(value) is types.TracebackType or type(value) is types.FrameType


def _is_transparent(owner: object, child: object) -> bool:
    """Whether reading an attribute of `owner` passes through `child` without naming it."""
    if is_a(owner, type):
        return type(child) is staticmethod or (type(child) is dict and "__module__" in child)
    return type(child) is dict and own_attributes(owner) is child


def _label_for_unnamed(value: Any) -> str:
    if type(value) is functools.partial:
        value = value.func
    if type(value) is types.MethodType and type(value.__func__) is types.FunctionType:
        owner: Any = value.__self__ if is_a(value.__self__, type) else type(value.__self__)
        return f"registered callback {class_name(owner)}.{value.__func__.__name__}"
    if type(value) is types.FunctionType:
        return f"registered callback {value.__name__}"
    return f"a {class_name(type(value))} that C code refers to"


def _local_name(owner: Any, child: object) -> str | None:
    frame = getattr(owner, _FRAME_OF[id(type(owner))]) if id(type(owner)) in _FRAME_OF else owner
    if type(frame) is not types.FrameType:
        return None
    inside = gc.get_referents(child) if type(child) is types.CellType else [child]
    for name, value in local_variables(frame).items():
        if inside and value is inside[0]:
            return f"{name} in {frame.f_code.co_name}()"
    return None


def _keys_of(mapping: Any, child: object) -> list[Any]:
    return [key for key, value in list(dict.items(mapping)) if value is child]


def _attribute_name(owner: object, child: object) -> str | None:
    for name, value in attributes(owner):
        if value is child or (type(value) is staticmethod and value.__func__ is child):
            return name
    return None
