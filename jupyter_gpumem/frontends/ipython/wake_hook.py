"""See that a cell never meets a parked tensor: resume first, or do not start the cell."""

import ast
import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from IPython.core.error import InputRejected

from ...errors import logging_our_faults
from ...interpreter.mentions import Mentions
from ...pytorch import moved
from ...pytorch.moved import Moved
from ...tracking.span import Span
from . import cell_uses
from .frontend import ShellFrontend

_CHECKPOINT = "__import__('jupyter_gpumem')._before_statement({})"


class NotRun(InputRejected):
    """IPython shows this in place of a traceback, and runs no queued cell."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


class WakeHook:
    """One of the shell's AST transformers, since only those can keep a cell from starting."""

    def __init__(
        self, frontend: ShellFrontend, cell: Callable[[], Span | None], woke: Callable[[], None]
    ) -> None:
        """`cell` gives the user's cell on this thread. `woke` is called if it resumes for one."""
        self._frontend, self._cell, self._woke = frontend, cell, woke
        self._later: weakref.WeakValueDictionary[int, ast.stmt] = weakref.WeakValueDictionary()

    def before_cell(self, source: str) -> None:
        """IPython walks a cell's tree recursively if it has any transformer, so we are one only
        while we are needed."""
        self.remove()
        if moved.has_parked() or "park" in source:
            self._frontend.shell.ast_transformers.append(self)

    def remove(self) -> None:
        with contextlib.suppress(ValueError):
            self._frontend.shell.ast_transformers.remove(self)

    def visit(self, tree: Any) -> Any:
        cell = self._cell()
        if cell is None or not isinstance(tree, ast.Module):
            return tree
        first, later = _split_at_a_move(tree.body, cell.source, self._frontend.roots.namespace)
        if self._wake_for(first, "This cell was not run"):
            self._woke()
        for statement in later:
            self._later[id(statement)] = statement
            first += [_checkpoint(statement), statement]
        tree.body = first
        return tree

    def before_statement(self, key: int) -> None:
        if statement := self._later.get(key):
            self._wake_for([statement], "The rest of this cell was not run")

    def before_widget_event(self, comm: object) -> None:
        """Its handlers cannot be held back, so without room they meet the guard."""
        waker = self._frontend.waker
        waker.wake_if_possible(waker.needed_by(Mentions(), [comm]))

    def _wake_for(self, statements: list[ast.stmt], refusal: str) -> bool:
        needed = self._needed_by(statements) if moved.has_parked() else {}
        if not needed:
            return False
        try:
            with self._frontend.output.showing_progress():
                self._frontend.waker.wake(needed)
            return True
        except Exception as error:  # IPython would drop a transformer that raised it.
            problem = f"{refusal}: it may use parked tensors, and they cannot come back.\n{error}\n"
            problem += self._ways_on()
        except KeyboardInterrupt:
            problem = f"{refusal}: it was interrupted while parked tensors were coming back."
        raise NotRun(problem)  # Outside the handlers, it keeps none of their frames.

    def _needed_by(self, statements: list[ast.stmt]) -> dict[int, Moved]:
        """If that cannot be worked out, all is needed."""
        waker = self._frontend.waker
        with logging_our_faults(), contextlib.suppress(SyntaxError, RecursionError):
            mentioned = cell_uses.uses(statements, self._frontend.shell.transform_cell)
            needed = waker.needed_by(mentioned)
            if cell_uses.only_defines(statements):
                waker.forget()
            return needed
        return moved.parked()

    def _ways_on(self) -> str:
        mention = self._frontend.wording.mention
        return (
            "Run the cell again when there is room. Until then:\n"
            f"  {mention('resume', 'NAME')} brings back one variable, if that fits.\n"
            f"  {mention('offload', 'NAME')} makes one usable on the CPU."
        )


def _split_at_a_move(
    statements: list[ast.stmt], source: str, namespace: dict[str, Any]
) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """What is parked after one of our own commands is known only once that has run."""
    if any(word in source for word in cell_uses.MOVES):
        for place, statement in enumerate(statements, start=1):
            if cell_uses.may_move_tensors(statement, namespace):
                return statements[:place], statements[place:]
    return list(statements), []


def _checkpoint(statement: ast.stmt) -> ast.stmt:
    call = ast.parse(_CHECKPOINT.format(id(statement))).body[0]
    for node in ast.walk(call):
        ast.copy_location(node, statement)
    return call
