"""Write a chain of references as a retention path, such as `runs['best'].model`."""

import functools
import gc
import sys
import types
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..interpreter.frame_locals import local_variables
from ..interpreter.objects import class_name, is_a, own_attributes, qualified_name
from .index import Kind
from .members import (
    MODULE_REGISTRIES,
    UNWRITABLE_KEY,
    Member,
    Namespace,
    Slot,
    attribute_member,
    is_plain_name,
    member_holding,
    members,
    public_properties,
    registered_members,
)
from .roots import Root, Source
from .snapshot import HeapSnapshot

_INTERNALS = (*MODULE_REGISTRIES, "__dict__", "__globals__", "__closure__")
_FRAME_ATTRIBUTES = (
    (types.GeneratorType, "gi_frame"),
    (types.CoroutineType, "cr_frame"),
    (types.AsyncGeneratorType, "ag_frame"),
)
_CALLBACKS = (types.FunctionType, types.MethodType, functools.partial)
_MOST_WORDS_SHOWN = 8
_MOST_OBJECTS_TO_SEARCH = 200  # The search for a public path gives up after this many.


class RetentionPath(NamedTuple):
    """How a root leads to one node."""

    words: tuple[str, ...]
    node: int
    parent: int  # This is the previous node in the chain.
    code: str | None = None  # This expression gives the node's object.
    removal: str | None = None  # This statement cuts the reference from the parent.
    attribute: str | None = None  # The last step of the chain is the attribute of this name.
    is_private: bool = False  # The words include a private attribute.

    @property
    def is_internal(self) -> bool:
        """Whether the path ends at a container that Python or `nn.Module` keeps for itself."""
        return self.attribute in _INTERNALS

    @property
    def is_shortened(self) -> bool:
        return len(self.words) > _MOST_WORDS_SHOWN

    @property
    def text(self) -> str:
        if self.is_shortened:
            return "".join((*self.words[:3], " … ", *self.words[-3:]))
        return "".join(self.words)


def retention_paths(
    snapshot: HeapSnapshot, root: Root, chain: Sequence[int]
) -> list[RetentionPath]:
    """Return the path to each node of the chain that a person could name, shortest first.

    Where the chain goes through a private attribute but a public way to the node exists, the path
    has the words and the code of the public way.
    """
    if root.source is Source.NATIVE:
        chain = _from_first_callback(snapshot, chain)
    return _PathBuilder(snapshot, root, chain).build()


def without_internals(snapshot: HeapSnapshot, paths: list[RetentionPath]) -> list[RetentionPath]:
    """Drop the longest paths, for as long as they end inside the interpreter or `nn.Module`."""
    end = len(paths)
    while end > 1 and _ends_in_internals(snapshot, paths[end - 1]):
        end -= 1
    return paths[:end]


def _ends_in_internals(snapshot: HeapSnapshot, path: RetentionPath) -> bool:
    value = snapshot.object(path.node)
    return path.is_internal or is_a(value, types.TracebackType, types.FrameType)


def _from_first_callback(snapshot: HeapSnapshot, chain: Sequence[int]) -> Sequence[int]:
    """Skip the containers in which C code keeps a callback, since users would not know them."""
    for position, node in enumerate(chain):
        if is_a(snapshot.object(node), *_CALLBACKS):
            return chain[position:]
    return chain


class _PathBuilder:
    def __init__(self, snapshot: HeapSnapshot, root: Root, chain: Sequence[int]) -> None:
        self._snapshot = snapshot
        self._root = root
        self._chain = chain
        self._paths: list[RetentionPath] = []
        self._public_paths: dict[int, RetentionPath] | None = None

    def build(self) -> list[RetentionPath]:
        root = self._root
        nodes = list(self._chain)
        parent = id(root)  # A library's root stands for the module or the class itself.
        if root.source is not Source.LIBRARY:
            parent = nodes.pop(0)
        label = root.label or _label_for_unnamed(self._snapshot.object(parent))
        code = _code_of_root(root, self._snapshot.namespace)
        self._paths.append(RetentionPath((label,), parent, id(root), code))

        for node in nodes:
            owner = self._object_at(self._paths[-1])
            child = self._snapshot.object(node)
            if node == nodes[-1] or not _is_transparent(owner, child):
                path = self._step_to(child)._replace(node=node, parent=parent)
                self._paths.append(self._made_public(path))
            parent = node
        return self._paths

    def _object_at(self, path: RetentionPath) -> Any:
        if path.node == id(self._root):
            return self._root.subject
        return self._snapshot.object(path.node)

    def _step_to(self, child: object) -> RetentionPath:
        """Extend the last path to an object that it refers to."""
        last = self._paths[-1]
        owner = self._object_at(last)
        local = _local_name(owner, child)
        if local:
            # The steps through tracebacks and frames would tell a reader nothing.
            start = without_internals(self._snapshot, self._paths)[-1]
            return _with_word(start, f" → {local}")

        if last.attribute in MODULE_REGISTRIES and self._snapshot.is_module(self._paths[-2].node):
            module = self._paths[-2]
            for layer in registered_members(self._object_at(module), last.attribute):
                if layer.value is child:
                    return self._extended(module, layer)

        member = self._array_item(owner, child) or member_holding(owner, child)
        if member is None:
            return _with_word(last, "")
        path = self._extended(last, member)
        captured = self._captured_name(member)
        if captured:
            words = _with_word(self._paths[-2], f" → {captured}").words
            return path._replace(words=words)
        return path

    def _extended(self, path: RetentionPath, member: Member) -> RetentionPath:
        namespace = self._snapshot.namespace
        attribute = None
        if member.slot.is_attribute and not member.registry:
            attribute = member.slot.key
        removal = None
        if attribute or not path.is_internal:
            removal = member.removal(path.code, namespace)
        # A name like `__self__` is Python's own, and a path leaves a module's registries out.
        is_standard = attribute and (attribute.endswith("__") or attribute in MODULE_REGISTRIES)
        return _with_word(path, self._word_for(member))._replace(
            node=id(member.value),
            code=member.code(path.code, namespace),
            removal=removal,
            attribute=attribute,
            is_private=path.is_private or (member.is_private and not is_standard),
        )

    def _word_for(self, member: Member) -> str:
        owner = member.owner
        name = member.slot.key
        if type(owner) is types.CellType:
            return ""
        if member.property_name or member.registry or type(name) is not str:
            return member.word
        if not member.slot.is_attribute:
            is_namespace = owner is self._root.subject or dict.__contains__(owner, "__builtins__")
            if not is_namespace:
                return member.word
        if self._root.source is Source.HIDDEN and is_a(owner, types.ModuleType, dict):
            return f" → {name}"  # This is a global of a script that `%run` has run.
        return f".{name}"

    def _captured_name(self, member: Member) -> str | None:
        """Name a global or a closure's variable, which the user knows better than its storage."""
        container = self._paths[-1].attribute
        if member.slot.is_attribute:
            return None
        if container == "__globals__" and type(member.slot.key) is str:
            return f"the global {member.slot.key}"
        if container == "__closure__":
            function = self._object_at(self._paths[-2])
            if type(function) is types.FunctionType:
                return str(function.__code__.co_freevars[member.slot.key])
        return None

    def _array_item(self, owner: Any, child: object) -> Member | None:
        kinds = self._snapshot.kinds
        if kinds.of(owner) is Kind.NUMPY_ARRAY:
            for position, item in enumerate(kinds.held_by_array(owner)):
                if item is child:
                    return Member(owner, Slot(owner, position), child)
        return None

    def _made_public(self, path: RetentionPath) -> RetentionPath:
        """Only the words and the code change, so a fix is still checked against the real chain."""
        if not path.is_private:
            return path
        if self._public_paths is None:
            self._public_paths = self._find_public_paths()
        public = self._public_paths.get(path.node)
        if public is None:
            return path
        return path._replace(words=public.words, code=public.code or path.code, is_private=False)

    def _find_public_paths(self) -> dict[int, RetentionPath]:
        """Search breadth first from the paths so far, among all that leads to the chain's end."""
        relevant = set(self._chain)
        if self._chain[-1] in self._snapshot.graph.parents:  # The owner of a pool is not in it.
            relevant |= self._snapshot.graph.above([self._chain[-1]])
        known = {path.node: path for path in self._paths}
        pending: deque[RetentionPath] = deque()
        for path in self._paths[-_MOST_WORDS_SHOWN:]:
            if not _ends_in_internals(self._snapshot, path):
                pending.append(path)

        while pending and self._chain[-1] not in known:
            path = pending.popleft()
            owner = self._object_at(path)
            for member in (*members(owner, relevant), *public_properties(owner)):
                node = id(member.value)
                if node in known or node not in relevant:
                    continue
                if member.is_private or member.word == UNWRITABLE_KEY:
                    continue
                known[node] = self._extended(path, member)
                pending.append(known[node])
                if len(known) - len(self._paths) >= _MOST_OBJECTS_TO_SEARCH:
                    return known
        return known


def _with_word(path: RetentionPath, word: str) -> RetentionPath:
    """Return a path that is one word longer, and has no code yet."""
    words = path.words
    if word:
        words += (word,)
    if len(words) > 3 * _MOST_WORDS_SHOWN:  # The middle of a long path is never shown.
        words = words[:_MOST_WORDS_SHOWN] + words[-_MOST_WORDS_SHOWN:]
    return RetentionPath(words, path.node, path.node, is_private=path.is_private)


def _code_of_root(root: Root, namespace: Namespace) -> str | None:
    if root.source is Source.VARIABLE and is_plain_name(root.label):
        return root.label
    if root.source is not Source.LIBRARY or "__import__" in namespace:
        return None
    owner: Any = sys.modules.get(root.module or "")
    code: str | None = f"__import__('sys').modules[{root.module!r}]"
    if is_a(root.subject, type):
        for name in qualified_name(root.subject).split("."):
            child = own_attributes(owner).get(name)
            code = attribute_member(owner, name, child).code(code, namespace)
            owner = child
    if owner is not root.subject:
        return None
    return code


def _is_transparent(owner: object, child: object) -> bool:
    """Whether reading an attribute of `owner` passes through `child` without naming it."""
    if not is_a(owner, type):
        return type(child) is dict and own_attributes(owner) is child
    if type(child) is dict:
        return "__module__" in child
    return type(child) is staticmethod


def _label_for_unnamed(value: Any) -> str:
    if type(value) is functools.partial:
        value = value.func
    if type(value) is types.MethodType and type(value.__func__) is types.FunctionType:
        cls: Any = value.__self__
        if not is_a(cls, type):
            cls = type(cls)
        return f"registered callback {class_name(cls)}.{value.__func__.__name__}"
    if type(value) is types.FunctionType:
        return f"registered callback {value.__name__}"
    return f"a {class_name(type(value))} that C code refers to"


def _local_name(owner: Any, child: object) -> str | None:
    """Name the child as a local variable, if the owner is a frame or a paused function."""
    frame = owner
    for cls, attribute in _FRAME_ATTRIBUTES:
        if type(owner) is cls:
            frame = getattr(owner, attribute)
    if type(frame) is not types.FrameType:
        return None
    if type(child) is types.CellType:
        contents = gc.get_referents(child)
        if not contents:
            return None
        child = contents[0]
    for name, value in local_variables(frame).items():
        if value is child:
            return f"{name} in {frame.f_code.co_name}()"
    return None
