"""List the user's variables, and the references that IPython keeps without being asked."""

import re
from collections.abc import Iterator
from typing import Any

from ...holders.roots import DELETE, RENEW, HiddenReference, RootProvider, last_error, last_result
from ...interpreter.objects import own_attributes

_NUMBERED_OUTPUT = re.compile(r"_\d+")
_NUMBERED_INPUT = re.compile(r"_i\d+")
_UNDERSCORES = ("_", "__", "___")


class ShellRoots(RootProvider):
    """Provides IPython's roots. An attribute that this version of IPython lacks counts as unset."""

    shell_name = "IPython"
    calling_thread = "the running cell"

    def __init__(self, shell: Any) -> None:
        self._shell = shell

    @property
    def namespace(self) -> dict[str, Any]:
        namespace: dict[str, Any] = self._shell.user_ns
        return namespace

    def variable_names(self) -> list[str]:
        """Return what `%who` would list, and the user's names that start with an underscore."""
        namespace = self.namespace
        hidden = self._shell.user_ns_hidden
        names = []
        for name in super().variable_names():
            is_ipythons = name in hidden and hidden[name] is namespace.get(name)
            if not is_ipythons and not _NUMBERED_INPUT.fullmatch(name):
                names.append(name)
        return names

    def hidden_references(self) -> Iterator[HiddenReference]:
        yield from self._outputs()
        yield from self._errors()
        # Dropping a script's module, unlike clearing it, leaves its functions working.
        scripts = getattr(self._shell, "_main_mod_cache", {})
        for path in list(scripts):
            name = re.split(r"[/\\]", path)[-1]
            yield HiddenReference(f"%run {name}", scripts, path, DELETE, "script")
        debugger = self._attribute(
            "the debugger's variable list", "kernel.debugger.variable_explorer"
        )
        yield debugger._replace(blank=RENEW, kind="debugger")

    def machinery(self) -> dict[str, object]:
        return {
            "get_ipython()": self._shell,
            "get_ipython().events": self._shell.events,
            "get_ipython().kernel": getattr(self._shell, "kernel", None),
            **super().machinery(),
        }

    def _outputs(self) -> Iterator[HiddenReference]:
        hidden = self._shell.user_ns_hidden
        history = getattr(self._shell.history_manager, "output_hist", hidden.get("_oh", {}))
        labels: dict[int, str] = {}  # Every reference to an output is labelled with its `Out[n]`.
        for count, value in list(history.items()):
            labels.setdefault(id(value), f"Out[{count}]")
            yield HiddenReference(f"Out[{count}]", history, count, DELETE)
        for reference in self._other_names_of_outputs():
            yield reference._replace(label=labels.get(id(reference.value), reference.label))

    def _other_names_of_outputs(self) -> Iterator[HiddenReference]:
        yield last_result()
        yield self._attribute("the last result", "last_execution_result.result")
        for key in _UNDERSCORES:
            yield self._attribute(key, f"displayhook.{key}")._replace(blank="")
        hidden = self._shell.user_ns_hidden
        for key, value in list(hidden.items()):
            if _NUMBERED_OUTPUT.fullmatch(key):
                reference = HiddenReference(f"Out[{key[1:]}]", hidden, key, DELETE)
            elif key in _UNDERSCORES:
                reference = HiddenReference(key, hidden, key, "")
            else:
                continue
            yield reference
            if self.namespace.get(key) is value:  # Otherwise, the user has assigned this name.
                yield reference._replace(mapping=self.namespace)

    def _errors(self) -> Iterator[HiddenReference]:
        yield from last_error()
        for path in (
            "last_execution_result.error_in_exec",
            "last_execution_result.error_before_exec",
            "InteractiveTB.tb",
            "InteractiveTB.pdb",
            "SyntaxTB.last_syntax_error",
        ):
            yield self._attribute("last traceback", path)._replace(kind="traceback")

    def _attribute(self, label: str, path: str) -> HiddenReference:
        """Return the reference at a dotted path under the shell."""
        *owners, key = path.split(".")
        owner = self._shell
        for name in owners:
            owner = getattr(owner, name, None)
        return HiddenReference(label, own_attributes(owner), key, owner=owner)
