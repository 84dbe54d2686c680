"""Resume the parked tensors that a cell may use, and do not start the cell if that fails."""

import ast
import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from IPython.core.error import InputRejected

from ...errors import logging_our_faults
from ...interpreter.collector import first_use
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
    """This is an AST transformer, because no other hook of IPython's can stop a cell."""

    def __init__(
        self, frontend: ShellFrontend, cell: Callable[[], Span | None], woke: Callable[[], None]
    ) -> None:
        """`cell` returns the cell that this thread is running. `woke` is called after a resume."""
        self._frontend = frontend
        self._cell = cell
        self._woke = woke
        # These statements, by id, are checked only when the cell has come to them.
        self._later: weakref.WeakValueDictionary[int, ast.stmt] = weakref.WeakValueDictionary()

    def before_cell(self, source: str) -> None:
        """Register only for cells that may meet a parked tensor.

        With any transformer, IPython walks the cell's tree recursively, which a deep cell can fail.
        """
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
        body, later = _split_after_a_move(tree.body, cell.source, self._frontend.roots.namespace)
        if self._wake_for(body, has_cell_begun=False):
            self._woke()
        for statement in later:
            self._later[id(statement)] = statement
            body += [_checkpoint(statement), statement]
        tree.body = body
        return tree

    def before_statement(self, key: int) -> None:
        statement = self._later.get(key)
        if statement:
            self._wake_for([statement], has_cell_begun=True)

    def before_widget_event(self, comm: object) -> None:
        """A widget's handlers cannot be stopped, so they meet the guard if there is no room."""
        waker = self._frontend.waker
        waker.wake_if_possible(waker.needed_by(Mentions(), [comm]))

    def _wake_for(self, statements: list[ast.stmt], has_cell_begun: bool) -> bool:
        """Return whether anything had to be resumed. Raise NotRun if it could not be."""
        if not moved.has_parked():
            return False
        needed = self._needed_by(statements)
        if not needed:
            return False
        with first_use():
            from ...move import messages

        try:
            with self._frontend.output.showing_progress():
                self._frontend.waker.wake(needed)
            return True
        except Exception as error:  # IPython would drop a transformer that raised it.
            problem = messages.cell_refused(has_cell_begun, error, self._frontend.wording)
        except KeyboardInterrupt:
            problem = messages.cell_interrupted(has_cell_begun)
        # Raised inside a handler, this would keep the failed attempt's frames as its context.
        raise NotRun(problem)

    def _needed_by(self, statements: list[ast.stmt]) -> dict[int, Moved]:
        """If the statements cannot be analysed, everything that is parked is needed."""
        waker = self._frontend.waker
        with logging_our_faults(), contextlib.suppress(SyntaxError, RecursionError):
            mentioned = cell_uses.uses(statements, self._frontend.shell.transform_cell)
            needed = waker.needed_by(mentioned)
            if cell_uses.only_defines(statements):
                waker.forget()
            return needed
        return moved.parked()


def _split_after_a_move(
    statements: list[ast.stmt], source: str, namespace: dict[str, Any]
) -> tuple[list[ast.stmt], list[ast.stmt]]:
    """What is parked after one of our own commands is known only once that has run."""
    if any(word in source for word in cell_uses.MOVES):
        for count, statement in enumerate(statements, start=1):
            if cell_uses.may_move_tensors(statement, namespace):
                return statements[:count], statements[count:]
    return list(statements), []


def _checkpoint(statement: ast.stmt) -> ast.stmt:
    """Make the statement that calls `before_statement` for this one."""
    call = ast.parse(_CHECKPOINT.format(id(statement))).body[0]
    for node in ast.walk(call):
        ast.copy_location(node, statement)
    return call
