"""The user's variables, and the references that IPython keeps behind their back."""

import builtins
import re
import sys
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

Shell = Any  # an InteractiveShell, whose attributes differ between versions
Sort = Literal["output", "traceback", "script", "debugger"]

_DELETE = object()
_RENEW = object()
_NUMBERED_OUTPUT = re.compile(r"_\d+")
_NUMBERED_INPUT = re.compile(r"_i\d+")


class Slot(NamedTuple):
    """One hidden reference: `mapping[key]`."""

    sort: Sort
    label: str
    mapping: dict[Any, Any]
    key: Any
    blank: object = None

    def drop(self) -> None:
        if self.blank is _DELETE:
            self.mapping.pop(self.key, None)
        elif self.blank is _RENEW:
            self.mapping[self.key] = type(self.mapping[self.key])()
        else:
            self.mapping[self.key] = self.blank


def running_count(shell: Shell) -> int | None:
    """The n of the `In[n]` that is running now."""
    result = getattr(shell.displayhook, "exec_result", None)
    return result.execution_count if result and result.info.store_history else None


def variable_names(shell: Shell) -> list[str]:
    """What `%who` would list, with names that start with an underscore too."""
    hidden = shell.user_ns_hidden
    return [
        name
        for name, value in list(shell.user_ns.items())
        if type(name) is str
        and hidden.get(name, _DELETE) is not value
        and not _NUMBERED_INPUT.fullmatch(name)
        and not (name.startswith("__") and name.endswith("__") and name.strip("_"))
    ]


def hidden_slots(shell: Shell) -> list[Slot]:
    slots = (*_outputs(shell), *_errors(shell), *_others(shell))
    return [slot for slot in slots if slot.mapping.get(slot.key) is not None]


def in_whole_groups(shell: Shell, slots: list[Slot]) -> list[Slot]:
    """IPython expects all of its references to an error or none, so they go together."""
    if any(slot.sort == "traceback" for slot in slots):
        errors = [slot for slot in hidden_slots(shell) if slot.sort == "traceback"]
        return [slot for slot in slots if slot.sort != "traceback"] + errors
    return slots


def _attributes(owner: object, *path: str) -> dict[str, Any]:
    """The attribute dict at the end of `path`; an empty one if this IPython has no such thing."""
    for name in path:
        owner = getattr(owner, "__dict__", {}).get(name) or getattr(owner, name, None)
    found = getattr(owner, "__dict__", None)
    return found if type(found) is dict else {}


def _outputs(shell: Shell) -> Iterator[Slot]:
    history = getattr(shell.history_manager, "output_hist", None)
    history = shell.user_ns_hidden.get("_oh", {}) if history is None else history
    labels: dict[int, str] = {}
    for count, value in list(history.items()):
        labels.setdefault(id(value), f"Out[{count}]")
        yield Slot("output", f"Out[{count}]", history, count, _DELETE)

    def slot(mapping: dict[str, Any], key: str, blank: object, fallback: str) -> Slot:
        return Slot("output", labels.get(id(mapping.get(key)), fallback), mapping, key, blank)

    for key, value in list(shell.user_ns_hidden.items()):
        numbered = _NUMBERED_OUTPUT.fullmatch(key)
        if numbered or key in ("_", "__", "___"):
            label, blank = (f"Out[{key[1:]}]", _DELETE) if numbered else (key, "")
            yield slot(shell.user_ns_hidden, key, blank, label)
            if shell.user_ns.get(key) is value:  # else the user has assigned it
                yield slot(shell.user_ns, key, blank, label)
    for key in ("_", "__", "___"):
        yield slot(_attributes(shell, "displayhook"), key, "", key)
    yield slot(vars(builtins), "_", _DELETE, "_")
    yield slot(_attributes(shell, "last_execution_result"), "result", None, "the last result")


def _errors(shell: Shell) -> Iterator[Slot]:
    for mapping, keys in (
        (vars(sys), ("last_value", "last_traceback", "last_exc")),
        (_attributes(shell, "last_execution_result"), ("error_in_exec", "error_before_exec")),
        (_attributes(shell, "InteractiveTB"), ("tb", "pdb")),
        (_attributes(shell, "SyntaxTB"), ("last_syntax_error",)),
    ):
        # With these names gone, `%debug` says that there is no traceback.
        blank = _DELETE if mapping is vars(sys) else None
        for key in keys:
            yield Slot("traceback", "last traceback", mapping, key, blank)


def _others(shell: Shell) -> Iterator[Slot]:
    # Dropping a script's module, unlike clearing it, leaves its functions working.
    scripts = getattr(shell, "_main_mod_cache", {})
    for path in list(scripts):
        name = re.split(r"[/\\]", path)[-1]
        yield Slot("script", f"%run {name}", scripts, path, _DELETE)
    debugger = _attributes(shell, "kernel", "debugger")
    yield Slot("debugger", "the debugger's variable list", debugger, "variable_explorer", _RENEW)
