"""A forward hook stays on its model, whatever becomes of the cell that registered it."""

from collections.abc import Iterable, Sequence
from types import CodeType

from ...interpreter.source import Source
from ...results.fixes import Fix
from ..code.edits import Splice
from . import room
from .findings import Proposal
from .growth_record import Grown
from .evidence import Scene


def fill(grown: Grown) -> bool:
    return bool(_on_lines(grown.scene, _lines_of(grown)))


def are_forgotten(grown: Grown) -> bool:
    """A cell that trains, and never mentions what the hooks collect, has no use for them."""
    scene, cell = grown.scene, grown.scene.stack.cell
    if not cell or not scene.trains or not _removal(scene, _lines_of(grown)):
        return False
    words = scene.stack.flow.words_behind(cell.source.tree)
    return words.isdisjoint({*grown.names, grown.root.label, "register_forward_hook"})


def removal(grown: Grown) -> Proposal:
    text = "Remove the hooks, if you are done with them."
    if not are_forgotten(grown):
        return Proposal(grown.bytes, f"{text} `register_forward_hook` returns a handle for that.")
    steps = room.merged([Fix((), _removal(grown.scene, _lines_of(grown))), grown.emptying])
    return Proposal(grown.bytes, text, steps=steps, mends=True)


def before_an_edit(scene: Scene, splices: Sequence[Splice]) -> tuple[str, ...] | None:
    """The statements that remove the hooks which an edit changes. None if they cannot go."""
    lines = {(splice.source, splice.line) for splice in splices}
    if not _on_lines(scene, lines):
        return ()
    is_registered_again = all("register_forward_hook" in source.text for source, _ in lines)
    removing = _removal(scene, lines)
    return removing if removing and is_registered_again else None


def _lines_of(grown: Grown) -> set[tuple[Source, int]]:
    return {(source, getattr(node, "lineno", 0)) for source, node in grown.mentions}


def _on_lines(scene: Scene, lines: Iterable[tuple[Source, int]]) -> list[CodeType]:
    hooks = scene.step.forward_hooks
    return [hook for hook in hooks if not scene.stack.lines_of(hook).isdisjoint(lines)]


def _removal(scene: Scene, lines: set[tuple[Source, int]]) -> tuple[str, ...]:
    """There is none if the model has other hooks too."""
    model = scene.code_for(scene.step.main_model)
    if not model or len(_on_lines(scene, lines)) < len(scene.step.forward_hooks):
        return ()
    return (f"for layer in {model}.modules(): layer._forward_hooks.clear()",)
