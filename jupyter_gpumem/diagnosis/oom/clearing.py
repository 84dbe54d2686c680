"""Remedies that make room, and leave the step as it is."""

from collections.abc import Iterable, Iterator, Sequence

from ...heap.targets import start_of
from ...pytorch import allocator_settings
from ...results.accounts import DeviceAccount
from ...results.diagnoses import Remedy
from ...results.fixes import CLEAN, Argument, Command, Fix, Wording
from ...results.holders import Holder
from ...units import MIB, listed, size
from .evidence import Evidence

_STATE = ".state[*]"  # the end of the path to an optimizer's own tensors
_OUTCOMES = {
    "free": "deletes {}",
    "offload": "moves {} to the CPU",
    "detach": "drops the autograd graphs of {}",
    "compact": "copies {} out of the large segments that it keeps",
}


def _before_a_rerun(replaced: Sequence[str], more: Iterable[Fix]) -> Fix:
    """`clean`, for the traceback; `free`, for what the cell would make a second time; and more."""
    statements: dict[str, None] = {}
    targets: dict[str, dict[Argument, None]] = {"free": dict.fromkeys(replaced)}
    for fix in more:
        statements.update(dict.fromkeys(fix.statements))
        for verb, names in fix.commands:
            targets.setdefault(verb, {}).update(dict.fromkeys(names))
    commands, deleted = [CLEAN], set(targets["free"])
    for verb, wanted in targets.items():
        # A variable that has been deleted cannot be named again, nor can a path under it.
        left = [name for name in wanted if start_of(str(name)) not in deleted]
        if verb == "free":
            left += [name for name in wanted if name == start_of(str(name))]
        if left:
            commands.append(Command(verb, tuple(left)))
    return Fix(tuple(commands), tuple(statements))


def before_a_change(evidence: Evidence, wording: Wording) -> str:
    """The start of a remedy that the user must carry out in their code."""
    piles, replaced = [pile for pile, _ in evidence.surplus.piles], evidence.surplus.replaced.names
    emptying = [each.emptying for each in piles if each.emptying and each.variable not in replaced]
    unhooking = [Fix((), (each.unhooking,)) for each in piles if each.unhooking]
    steps = wording.in_a_sentence(_before_a_rerun((), emptying + unhooking))
    text = f"Run {steps}."
    if evidence.traceback_holds >= MIB:
        held = evidence.sized(evidence.traceback_holds)
        text = f"The traceback now holds {held}, so run {steps}."
    if any(each.statements for each in emptying):
        text += " That drops what this run has collected."
    if replaced:
        free = wording.mention("free", *replaced)
        text += (
            f" If you will run the cell from its start, and so lose what it has done, also {free}."
        )
    return text


def of_earlier_cells(evidence: Evidence, wording: Wording) -> Iterator[Remedy]:
    surplus = evidence.surplus
    usable = [each for each in surplus.idle if each._fix or _goes_anyway(each, evidence)]
    fixed = [each for each in usable if not _goes_anyway(each, evidence)]
    fixes = [each._fix for each in fixed if each._fix]
    effects = [f"empties `{each.path}`" for each in fixed if each._fix and each._fix.statements]
    saves = sum(each.bytes for each in usable) + surplus.old_traceback
    if surplus.gradients:
        model, gradients = surplus.gradients
        fixes.append(Fix((), (f"{model}.zero_grad()",)))
        effects.append("drops the gradients")
        saves += gradients
    if saves:
        yield _command(saves, fixes, effects, evidence, wording)


def _goes_anyway(holder: Holder, evidence: Evidence) -> bool:
    replaced = evidence.surplus.replaced
    return holder._root in replaced.names and holder._root not in replaced.still_held


def _command(
    saves: int, fixes: list[Fix], effects: list[str], evidence: Evidence, wording: Wording
) -> Remedy:
    """With all that it does, in words. `effects` has those of its statements."""
    replaced, made = evidence.surplus.replaced.names, evidence.surplus.replaced.of_this_run
    fix, how = _before_a_rerun(replaced, fixes), "Run this, and then the cell again"
    if wording.unit == "script":  # its next run has no traceback, and no earlier variables
        replaced = made = ()
        whole = _before_a_rerun((), fixes)
        fix = whole._replace(commands=whole.commands[1:]) if fixes else whole
        how = f"Put this before {evidence.step.cell or 'the step'}"
    done, afterword = list(effects), ""
    if replaced:
        done.append(f"deletes {_quoted(replaced)} (which the cell makes anew)")
    if made:
        afterword = f" That loses what this run has done to {_quoted(made)}."
    for verb, targets in fix.commands:
        names = [name for name in targets if isinstance(name, str) and name not in replaced]
        if names:
            done.append(_OUTCOMES[verb].format(_quoted(names)))
        for optimizer in (n.removesuffix(_STATE) for n in names if n.endswith(_STATE)):
            afterword += f" To train on: {wording.mention('resume', optimizer)}."
    what = listed(done, len(done)) or "touches none of your variables"
    return Remedy(saves, f"{how}. It {what}.{afterword}", wording.code(fix))


def _quoted(names: Sequence[str]) -> str:
    return listed([f"`{name}`" for name in names], 6)


def for_the_cause(evidence: Evidence, wording: Wording) -> Iterator[Remedy]:
    """Where the room was there, but PyTorch could not have it."""
    found = evidence.from_message
    causes = (found.cause, *found.also)
    if found.cause == "limit":
        call = f"{evidence.torch}.cuda.set_per_process_memory_fraction(1.0, {evidence.device})"
        saves = found.facts["total"] - found.facts["allowed"]
        effect = "lifts the limit (ask first, if you did not set it)"
        yield _command(saves, [Fix((), (call,))], [effect], evidence, wording)
    if "outside_pytorch" in causes:
        yield from _orphans(evidence, wording)
    if found.cause == "fragmentation":
        yield from _fragmentation(evidence, wording)


def _orphans(evidence: Evidence, wording: Wording) -> Iterator[Remedy]:
    orphans = [each for each in evidence.neighbours if each.kind == "orphan" and each.mine]
    saves = sum(each.bytes or 0 for each in orphans)
    if saves and saves >= evidence.shortfall:
        kills = tuple(Command("kill", (each.pid,)) for each in orphans)
        effect = "ends the workers that a dead process of yours has left"
        yield _command(saves, [Fix(kills)], [effect], evidence, wording)


def _fragmentation(evidence: Evidence, wording: Wording) -> Iterator[Remedy]:
    facts, replaced = evidence.from_message.facts, evidence.surplus.replaced.names
    pinning = [h for h in evidence.holders.holders if h._compactable and h._root not in replaced]
    pinning = [each for each in pinning if each.pins >= evidence.requested / 20]
    saves = sum(each.pins for each in pinning)
    if saves + facts.get("free", 0) >= evidence.requested:
        names = tuple(each._compactable for each in pinning if each._compactable)
        yield _command(saves, [Fix((Command("compact", names),))], [], evidence, wording)
    unused = facts["reserved"] - facts["allocated"]
    setting = allocator_settings.setting_to_expand_segments()
    if not evidence.can_expand:
        yield Remedy(unused, "Pad batches to a few fixed sizes, or run the largest first.")
    elif call := allocator_settings.code_to_expand_segments():
        effect = f"turns on expandable segments (as {setting} does from the start)"
        yield _command(
            unused, [Fix((), (f"{evidence.torch}.{call}",))], [effect], evidence, wording
        )
    else:
        yield Remedy(unused, f"Restart with {setting}.")


def freer_card(evidence: Evidence, wording: Wording) -> Iterator[Remedy]:
    here = [card for card in evidence.cards if card.index == evidence.device]
    others = [card for card in evidence.cards if card not in here and card.free]
    if not here or not others:
        return
    best = max(others, key=_room)
    gain = _room(best) - _room(here[0])
    if gain >= max(evidence.shortfall, _room(here[0]) / 20):
        how = f"`cuda:{best.index}`"
        if best.index is None:
            how = f"restart, then {wording.mention('pick')}"
        yield Remedy(gain, f"Use a freer card: {best.label} has {size(best.free)} free ({how}).")


def _room(card: DeviceAccount) -> int:
    return sum(n or 0 for n in (card.free, card.allocated, card.cached, card.overhead))
