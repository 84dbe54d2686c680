"""The first question: what was there that the step did not need?"""

import ast
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType

from ...holders.roots import Source
from ...interpreter.source import Place, spans
from ...results.fixes import Command, Fix
from ...results.holders import GRADIENTS, PARAMETERS, Holder
from ...units import listed, size
from ..code import edits, liveness
from ..code.liveness import Liveness
from . import room
from .findings import Finding, Proposal
from .evidence import Scene
from .stack import Call

_OLD_TRACEBACK = "the traceback of the previous error"
_LOSE_NOTHING = ("clean", "offload", "detach", "compact")
_END_THE_ERROR = "import sys, traceback; traceback.clear_frames(sys.exc_info()[2])"
_COLLECT = "import gc; gc.collect()"


def from_before(scene: Scene) -> Iterator[Finding]:
    """All that is from earlier cells makes one finding, since one step frees it."""
    parts: list[tuple[int, str]] = []
    fixes, notes = [], []
    if amount := scene.claim(_old_traceback(scene)):
        parts.append((amount, _OLD_TRACEBACK))
    stuck = 0
    for holder in _idle_holders(scene):
        parts.append((holder.bytes, _name_of(holder, scene)))
        if holder._root in scene.stack.on_a_rerun.replaced and not holder.shared_with:
            continue
        if holder._fix and _loses_nothing(holder._fix):
            fixes.append(holder._fix)
        elif holder._root not in scene.stack.on_a_rerun.replaced:
            stuck += holder.bytes
            notes.append(_for_the_user_to_decide(holder, scene))
    for amount, model in _unused_gradients(scene):
        parts.append((amount, f"the gradients of `{model}`"))
        fixes.append(Fix((), (f"{model}.zero_grad()",)))
    if not parts:
        return
    total = sum(amount for amount, _ in parts)
    names = listed(list(dict.fromkeys(name for _, name in sorted(parts, reverse=True))))
    verb = "holds" if len(parts) == 1 and "the gradients" not in names else "hold"
    proposals = [Proposal(stuck, note) for note in notes]
    if stuck < total:
        freeing = Proposal(
            total - stuck,
            "Make room, and run the cell again.",
            steps=room.merged(fixes),
            mends=True,
        )
        proposals.insert(len(proposals) if 2 * stuck > total else 0, freeing)
    headline = f"{names} still {verb} {size(total)}, which this {scene.wording.unit} does not need."
    is_the_last_error = max(parts)[1] == _OLD_TRACEBACK
    yield Finding(headline, proposals, total, names, is_the_last_error=is_the_last_error)


def of_the_handled_error(scene: Scene, handled: BaseException | None) -> Iterator[Finding]:
    """Inside `except`, the error keeps all the variables of the calls that it ended."""
    if handled is None:
        return
    frames = [frame for frame, _ in traceback.walk_tb(handled.__traceback__)]
    ended = {id(frame) for frame in frames} - {id(call.frame) for call in scene.stack.calls}
    in_use = scene.under(scene.step.values) | scene.model_blocks.keys()
    amount = scene.claim((scene.graph.blocks_under(ended) - in_use) & scene.new)
    if not amount:
        return
    text = "Leave the `except` block before you try again."
    proposals = [Proposal(amount, text)]
    for _, place in scene.stack.users:
        handlers = (node for node in place.source.parents if isinstance(node, ast.ExceptHandler))
        for handler in handlers:
            if any(spans(statement, place.line) for statement in handler.body):
                splices = edits.add_before(place.source, handler.body[0], _END_THE_ERROR) or ()
                proposals[:0] = [Proposal(amount, "Let the first attempt go.", splices)]
    headline = (
        f"the retry runs inside `except`, where the first attempt's error holds {size(amount)}."
    )
    yield Finding(headline, proposals, amount, "held by the error that `except` is handling", True)


def of_this_run(scene: Scene) -> Iterator[Finding]:
    """The variables that the running code was done with, or was about to assign again."""
    for call in reversed(scene.step.outer_calls):
        is_a_function = not call.name.startswith("<")
        if call.place and (is_a_function or call.place is scene.stack.cell):
            yield from _finished_with(scene, call, call.place)
    yield from _garbage(scene)


def _old_traceback(scene: Scene) -> set[int]:
    """This error has taken its place, so it has gone, or is garbage."""
    garbage = scene.graph.garbage
    if not scene.failure.after_an_error:
        return set()
    nodes = scene.graph.children[id(garbage)] if garbage else []
    frames = [node for node in nodes if type(scene.snapshot.object(node)) is FrameType]
    in_frames = scene.graph.blocks_under(frames) & scene.attributed_to(Source.GARBAGE)
    return (scene.gone | in_frames) - scene.new - scene.model_blocks.keys()


def _idle_holders(scene: Scene) -> Sequence[Holder]:
    """A library may be using what it holds, so only the user's own and the shell's count."""
    needed = scene.under_variables(scene.stack.on_a_rerun.read) | scene.under(scene.step.values)
    idle: set[int] = set()
    for share in scene.search.attribution.shares:
        if share.root.source in (Source.VARIABLE, Source.HIDDEN, Source.GARBAGE):
            blocks = (share.blocks.keys() & scene.failure.earlier) - needed - scene.gone
            if scene.claim(blocks):
                idle |= blocks
    return scene.search.holders(lambda address, _: address in idle, needed).holders


def _name_of(holder: Holder, scene: Scene) -> str:
    if holder._in_traceback:
        return _OLD_TRACEBACK
    if holder.path == "unreachable cycles":
        return "garbage that Python has not collected"
    if holder._root.startswith("Out["):
        return f"the displayed result `{holder._root}`"
    name = f"`{holder._root}`" if "._" in holder.path else f"`{holder.path}`"
    if holder._root in scene.stack.on_a_rerun.replaced:
        name = f"the earlier {name}"
    return name if holder.origin is None else f"{name} from In[{holder.origin}]"


def _loses_nothing(fix: Fix) -> bool:
    return not fix.statements and all(verb in _LOSE_NOTHING for verb, _ in fix.commands)


def _for_the_user_to_decide(holder: Holder, scene: Scene) -> str:
    if holder._fix is None or holder._root in scene.stack.on_a_rerun.mentioned:
        return f"See {scene.wording.mention('why')} for what can be done about `{holder.path}`."
    return f"If you are done with `{holder.path}`, run {scene.wording.in_a_sentence(holder._fix)}."


def _unused_gradients(scene: Scene) -> Iterator[tuple[int, str]]:
    """With code for their model."""
    is_inference = scene.step.model_call and not scene.step.cell_asks_for_gradients
    model = scene.code_for(scene.step.main_model) if is_inference else None
    blocks = {at for at, role in scene.failure.roles.items() if role == GRADIENTS} - scene.new
    if model and "grad" not in scene.stack.flow.words and (amount := scene.claim(blocks)):
        yield amount, model


def _finished_with(scene: Scene, call: Call, place: Place) -> Iterator[Finding]:
    variables, rest = scene.stack.variables(call), _rest_of(scene, call, place)
    replaced = {name for name, line in rest.replaced.items() if line >= place.line}
    if any(isinstance(n, ast.Break | ast.Continue) for n in _between(place, rest, replaced)):
        replaced = set()  # The loop could end with the variable still empty.
    done = set() if call.name != "<module>" else _assigned_before(place)
    done -= rest.mentioned | rest.replaced.keys()
    others = [value for name, value in list(variables.items()) if name not in replaced | done]
    others += [v for each in scene.stack.calls if each is not call for v in each.locals.values()]
    kept = scene.under(others)
    for names, finding in ((replaced, _about_to_be_replaced), (done, _no_longer_used)):
        under = {name: (scene.under([variables.get(name)]) & scene.new) - kept for name in names}
        large = sorted(name for name in names if scene.size(under[name]) >= scene.least)
        blocks = set().union(*(under[name] for name in large))
        has_weights = any(scene.role_of(address) == PARAMETERS for address in blocks)
        if amount := scene.claim(blocks):
            yield finding(scene, place, large, amount, has_weights)


def _rest_of(scene: Scene, call: Call, place: Place) -> Liveness:
    rest = place.body[place.body.index(place.statements_in_scope[0]) :]
    if call.name == "<module>":
        return scene.stack.liveness(rest, place.line)
    return liveness.of_statements(rest, place.line, lambda mention: [mention])


def _between(place: Place, rest: Liveness, names: set[str]) -> Iterator[ast.AST]:
    last = max((rest.replaced[name] for name in names), default=0)
    for line in range(place.line, last + 1):
        yield from Place(place.source, line).nodes


def _assigned_before(place: Place) -> set[str]:
    earlier = place.body[: place.body.index(place.statements[0])]
    return {name for statement in earlier for name in liveness.names_assigned(statement)}


def _about_to_be_replaced(
    scene: Scene, place: Place, names: list[str], amount: int, has_weights: bool
) -> Finding:
    code = " = ".join([*names, "None"])
    if has_weights:  # Optimizers and trainers are in cycles.
        code += f"; {_COLLECT}"
    splices = edits.add_before(place.source, place.statement, code)
    text = "Let the old values go first." if splices else f"Run `{code}` before {place}."
    what = f"the old value of {room.quoted(names)}"
    headline = f"{what} still holds {size(amount)} while the new one is made."
    return Finding(headline, [Proposal(amount, text, splices or ())], amount, what, True)


def _no_longer_used(scene: Scene, place: Place, names: list[str], amount: int, _: bool) -> Finding:
    code = scene.wording.code(Fix((Command("offload", tuple(names)),)))
    splices = edits.add_before(place.source, place.statements[0], code) or ()
    what = room.quoted(names)
    proposal = Proposal(amount, f"Move {what} to CPU RAM, or delete what you do not need.", splices)
    headline = (
        f"{size(amount)} is in {what}, which the rest of the {scene.wording.unit} never uses."
    )
    return Finding(headline, [proposal], amount, f"{what}, no longer used", True)


def _garbage(scene: Scene) -> Iterator[Finding]:
    """With the blocks that have gone, up to the bytes that have been collected since."""
    blocks, collected = scene.attributed_to(Source.GARBAGE), scene.failure.collected
    loops = [place for _, place in scene.stack.users if place.loops]
    if not loops or not scene.stack.has_frames:
        return
    for address in sorted(scene.gone, key=lambda each: -scene.size([each])):
        if scene.size([address]) <= collected:
            blocks.add(address)
            collected -= scene.size([address])
    if amount := scene.claim(blocks & scene.new):
        splices = edits.add_before(loops[0].source, loops[0].loops[0].body[0], _COLLECT) or ()
        proposal = Proposal(amount, "Run `gc.collect()` each time round the loop.", splices)
        headline = f"the loop has left {size(amount)} of garbage that Python has not collected."
        yield Finding(headline, [proposal], amount, "garbage that the loop has left", True)
