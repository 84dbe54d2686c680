"""The diagnosis of an error, and of the set-up."""

from ..results.diagnoses import Brief, Checkup, Explanation, Notice
from ..results.fixes import Wording
from ..units import MIB, listed, size
from .document import Block, Document, Table, Text

_MOST_ADVICE_IN_BRIEF = 5
_SPLIT = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "leftovers": "leftovers of earlier cells",
    "activations": "activations and temporaries",
}


def brief(result: Brief, wording: Wording) -> Document:
    blocks = _diagnosis(result.explanation, wording, _MOST_ADVICE_IN_BRIEF)
    if len(result.explanation.advice) > _MOST_ADVICE_IN_BRIEF:
        blocks.append(Text(f"{wording.mention('explain')} has more.", "muted", indented=True))
    return Document(blocks, is_warning=True)


def explanation(result: Explanation, wording: Wording) -> Document:
    blocks = _diagnosis(result, wording, len(result.advice))
    if result.facts:
        rows = [(name, str(n) if name == "device" else size(n)) for name, n in result.facts.items()]
        blocks.append(Table(("text", "number"), rows, ("The message states", "")))
    if result.other_families:
        blocks.append(Text(f"Also in the text: {listed(result.other_families, 8)}.", "muted"))
    return Document(blocks, is_warning=result.family is not None)


def _diagnosis(result: Explanation, wording: Wording, most_advice: int) -> list[Block]:
    at_least = "at least " if result._at_least else ""
    lines = []
    split = result.split or {}
    if parts := [f"{at_least}{size(n)} {_SPLIT[part]}" for part, n in split.items() if n >= MIB]:
        lines.append(f"At the failure: {', '.join(parts)}.")
    lines += [f"- {advice}" for advice in result.advice[:most_advice]]
    if (result.traceback_holds or 0) >= MIB:
        lines.append(
            f"The traceback now holds {at_least}{size(result.traceback_holds)}: "
            f"run {wording.mention('clean')} before you try again."
        )
    return [Text(result.summary, "strong"), *(Text(line, indented=True) for line in lines)]


def checkup(result: Checkup, _: Wording) -> Document:
    blocks = []
    for each in result.findings:
        text = f"{each.level}: {each.message}"
        blocks.append(Text(text) if each.level == "ok" else Text(text, "strong"))
    return Document(blocks)


def notice(result: Notice, _: Wording) -> Document:
    return Document([Text(f"gpumem: {result.text}", "muted")])
