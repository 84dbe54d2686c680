"""The diagnosis of an error, and of the set-up."""

from typing import TYPE_CHECKING

from ..units import MIB, listed, size
from .document import Block, Document, Table, Text

if TYPE_CHECKING:
    from ..diagnosis.doctor import Checkup
    from ..diagnosis.explain import Explanation

_MOST_ADVICE_IN_BRIEF = 5
_SPLIT = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer_state": "optimizer state",
    "leftovers": "leftovers of earlier cells",
    "activations": "activations and temporaries",
}


def explanation(result: "Explanation", brief: bool = False) -> Document:
    blocks: list[Block] = [Text(result.summary, "strong")]
    if result.split:
        parts = [f"{size(n)} {_SPLIT[part]}" for part, n in result.split.items() if n >= MIB]
        blocks += [Text(f"At the failure: {', '.join(parts)}.", indented=True)] if parts else []
    advice = result.advice[:_MOST_ADVICE_IN_BRIEF] if brief else result.advice
    blocks += [Text(f"- {line}", indented=True) for line in advice]
    if (result.traceback_holds or 0) >= MIB:
        held = f"The traceback now holds {size(result.traceback_holds)}"
        blocks.append(Text(f"{held}: run `%gpumem clean` before you try again.", indented=True))
    if len(advice) < len(result.advice):
        blocks.append(Text("`%gpumem explain` has more.", "muted", indented=True))
    if not brief and result.facts:
        rows = [(name, str(n) if name == "device" else size(n)) for name, n in result.facts.items()]
        blocks.append(Table(("text", "number"), rows, ("The message states", "")))
    if not brief and result.other_families:
        blocks.append(Text(f"Also in the text: {listed(result.other_families, 8)}.", "muted"))
    return Document(blocks, is_warning=result.family is not None)


def checkup(result: "Checkup") -> Document:
    return Document(
        [
            Text(f"{each.level}: {each.message}", "plain" if each.level == "ok" else "strong")
            for each in result.findings
        ]
    )
