"""Put a chain of references into the user's words, and into code where there is any."""

import gc
import types
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..probes import frames
from ..probes.objects import ancestry, class_attributes, class_name, collection_type, is_a
from .graph import Graph
from .kinds import Kind
from .roots import Root, Source

_MODULE_REGISTRIES = ("_modules", "_parameters", "_buffers")
_BUILT_IN_PROPERTIES = {
    *("__traceback__", "__context__", "__cause__", "args", "_result", "_exception"),
    *("__defaults__", "__kwdefaults__", "cell_contents", "__self__"),
}
_SUSPENDED = {"generator": "gi_frame", "coroutine": "cr_frame", "async_generator": "ag_frame"}
_MOST_STEPS_SHOWN = 8
_LONGEST_CODE = 1000


class Route(NamedTuple):
    """How to get to one object."""

    steps: tuple[str, ...]
    code: str | None
    node: int
    removal: str | None = None  # a statement that takes the object out of its parent

    @property
    def text(self) -> str:
        steps = self.steps
        if len(steps) > _MOST_STEPS_SHOWN:
            steps = (*steps[:3], " … ", *steps[-3:])
        return "".join(steps)


def routes(graph: Graph, root: Root, chain: Sequence[int]) -> list[Route]:
    """A route to each object in `chain` that has a name: an attribute dict has none."""
    label = root.label or _callback_label(graph.objects[chain[0]])
    found = [Route((label,), root.code, chain[0])]
    owner = graph.objects[chain[0]]
    if root.source is Source.LIBRARY:
        found, owner, chain = [Route((label,), root.code, id(root))], root.subject, [0, *chain]
    for key in chain[1:]:
        child = graph.objects[key]
        if _is_attribute_dict(owner, child) and key != chain[-1]:
            continue
        found.append(_step(graph, root, found, owner, child))
        owner = child
    return found


def _step(graph: Graph, root: Root, found: list[Route], owner: Any, child: Any) -> Route:
    last, key = found[-1], id(child)

    def onward(text: str, code: str | None = None, removal: str | None = None) -> Route:
        whole = last.code + code if last.code and code and len(last.code) < _LONGEST_CODE else None
        steps = (*last.steps, text) if text else last.steps
        if len(steps) > 3 * _MOST_STEPS_SHOWN:  # the middle is not shown anyway
            steps = steps[:_MOST_STEPS_SHOWN] + steps[-_MOST_STEPS_SHOWN:]
        return Route(steps, whole, key, removal.format(whole) if whole and removal else None)

    if local := _local_name(owner, child):
        # The way through tracebacks and frames says nothing to a reader.
        named = (r for r in reversed(found) if not _is_plumbing(graph.objects.get(r.node)))
        return Route((*next(named, found[0]).steps, f" → {local}"), None, key)
    if len(found) > 1 and (name := _closed_over(graph.objects.get(found[-2].node), owner, child)):
        index = next(i for i, cell in enumerate(owner) if cell is child)
        return Route((*found[-2].steps, f" → {name}"), last.code and f"{last.code}[{index}]", key)
    if type(owner) is staticmethod:  # reading the attribute has unwrapped it
        return Route(last.steps, last.code, key)
    if type(owner) is types.CellType:
        return onward("", ".cell_contents")
    if key in graph.gradients and id(owner) in graph.owners.get(key, ()):
        return onward(".grad", ".grad")
    is_globals = type(owner) is dict and (owner is root.subject or "__builtins__" in owner)
    if is_globals and (entry := _key_of(owner, child)) and type(entry[0]) is str:
        if last.steps[-1] == ".__globals__":
            return Route((*last.steps[:-1], f" → the global {entry[0]}"), None, key)
        text = f" → {entry[0]}" if root.source is Source.HIDDEN else f".{entry[0]}"
        return onward(text, f".{entry[0]}" if entry[0].isidentifier() else None, "{} = None")
    if is_a(owner, dict) and (entry := _key_of(owner, child)):
        literal = _literal(entry[0])
        if last.steps[-1][1:] in _MODULE_REGISTRIES and type(entry[0]) is str:
            text = f"[{entry[0]}]" if entry[0].isdigit() else f".{entry[0]}"
            return Route((*last.steps[:-1], text), last.code and f"{last.code}[{literal}]", key)
        shown = literal if literal and len(literal) <= 40 else "…"
        return onward(f"[{shown}]", literal and f"[{literal}]", "del {}")
    for index, item in enumerate(_items(graph, owner)):
        if item is child:
            return onward(
                f"[{index}]", None if graph.kinds.of(owner) is Kind.ARRAY else f"[{index}]"
            )
    for attribute, value in _attributes(owner):
        if value is child:
            code = f".{attribute}" if attribute.isidentifier() else None
            return onward(f".{attribute}", code, "{} = None" if is_a(owner, type) else None)
    return onward("")


def _is_plumbing(value: object) -> bool:
    return type(value) is types.TracebackType or type(value) is types.FrameType


def _callback_label(value: Any) -> str:
    function = value.__func__ if type(value) is types.MethodType else value
    if type(function) is types.FunctionType:
        return f"registered callback {function.__name__}"
    return f"a {class_name(type(value))} that C code refers to"


def _local_name(owner: Any, child: object) -> str | None:
    attribute = _SUSPENDED.get(class_name(type(owner)))
    is_suspended = is_a(owner, types.GeneratorType, types.CoroutineType, types.AsyncGeneratorType)
    frame = getattr(owner, attribute) if attribute and is_suspended else owner
    if type(frame) is not types.FrameType:
        return None
    inside = gc.get_referents(child) if type(child) is types.CellType else [child]
    for name, value in frames.local_variables(frame).items():
        if inside and value is inside[0]:
            return f"{name} in {frame.f_code.co_name}()"
    return None


def _closed_over(function: Any, cells: object, child: object) -> str | None:
    if type(function) is types.FunctionType and function.__closure__ is cells is not None:
        pairs = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        return next((name for name, cell in pairs if cell is child), None)
    return None


def _key_of(mapping: Any, child: object) -> tuple[Any] | None:
    return next(((key,) for key, value in list(dict.items(mapping)) if value is child), None)


def _literal(key: Any, depth: int = 0) -> str | None:
    """The key as source code, if writing it runs none of the user's."""
    if any(type(key) is simple for simple in (str, bytes, bool, type(None))):
        return repr(key)
    if type(key) is int and key.bit_length() < 256:
        return repr(key)
    if type(key) is tuple and len(key) < 8 and depth < 3:
        return repr(key) if all(_literal(part, depth + 1) for part in key) else None
    return None


def _items(graph: Graph, owner: Any) -> list[Any]:
    if is_a(owner, list, tuple, deque):
        return list(collection_type(owner).__iter__(owner))
    if graph.kinds.of(owner) is Kind.ARRAY:
        return list(graph.kinds.array_type.flat.__get__(owner))
    return []


def _is_attribute_dict(owner: object, child: object) -> bool:
    if type(child) is not dict or is_a(owner, types.ModuleType):
        return False
    if is_a(owner, type):
        return "__module__" in child
    return _attribute_dict(owner) is child


def _attribute_dict(owner: object) -> Any:
    for cls in ancestry(type(owner)):
        getter = class_attributes(cls).get("__dict__")
        if is_a(getter, types.GetSetDescriptorType, types.MemberDescriptorType):
            return getter.__get__(owner)
    return {}


def _attributes(owner: Any) -> Iterator[tuple[str, object]]:
    """Attributes, slots and the fields of built-in types; never a property."""
    own = class_attributes(owner) if is_a(owner, type) else _attribute_dict(owner)
    pairs = list(dict.items(own) if is_a(own, dict) else own.items())
    yield from ((name, value) for name, value in pairs if type(name) is str)
    for cls in ancestry(type(owner)):
        for name, getter in list(class_attributes(cls).items()):
            is_field = type(getter) is types.MemberDescriptorType and name != "__dict__"
            if is_field or (
                type(getter) is types.GetSetDescriptorType and name in _BUILT_IN_PROPERTIES
            ):
                try:
                    yield name, getter.__get__(owner)
                except (AttributeError, ValueError, TypeError):  # an empty slot or cell
                    continue
    yield "__class__", type(owner)


def is_detour(graph: Graph, route: Route) -> bool:
    """Whether a path that ended here would end in the interpreter's or PyTorch's own wiring."""
    wiring = (*_MODULE_REGISTRIES, "__dict__", "__closure__")
    return _is_plumbing(graph.objects.get(route.node)) or route.steps[-1][1:] in wiring
