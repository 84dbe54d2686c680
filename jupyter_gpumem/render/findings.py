"""The diagnosis of an error, and of the set-up."""

from collections.abc import Iterator

from ..results.diagnoses import Brief, Checkup, Explanation, Notice
from ..results.fixes import Wording
from ..units import listed, size
from . import peak
from .document import Block, Code, Document, Table, Text, cell_name
from .holders import holder_table

_MOST_ADVICE_IN_BRIEF, _MOST_REMEDIES_IN_BRIEF = 5, 2
_MOST_HOLDERS = 8
_CAUSES = {
    "tensors": "live tensors",
    "fragmentation": "fragmentation",
    "outside_pytorch": "memory held outside PyTorch",
    "limit": "a limit on this process",
}


def brief(result: Brief, wording: Wording) -> Document:
    found = result.explanation
    most = _MOST_REMEDIES_IN_BRIEF if found.remedies else _MOST_ADVICE_IN_BRIEF
    blocks = [Text(found.summary, "strong"), *_advice(found, most)]
    if len(found.remedies or found.advice) > most:
        blocks.append(Text(f"{wording.mention('explain')} has more.", "muted", indented=True))
    return Document(blocks, is_warning=True)


def explanation(result: Explanation, wording: Wording) -> Document:
    blocks: list[Block] = [Text(result.summary, "strong"), *_advice(result, len(result.advice))]
    if result._position is not None:
        count = "" if result.cell is None else f", {cell_name(result.cell)}"
        blocks.insert(0, Text(f"The error is in cell {result._position} of the notebook{count}."))
    elif result.cell is not None:
        blocks.insert(0, Text(f"The last GPU error was in {cell_name(result.cell)}.", "muted"))
    if result.also:
        blocks.append(
            Text(f"Also contributing: {listed([_CAUSES[each] for each in result.also])}.")
        )
    if result.holders:
        blocks.append(Text("What held the memory, just after the failure:"))
        blocks.append(holder_table(result.holders[:_MOST_HOLDERS], None))
    if result.facts:
        rows = [(name, str(n) if name == "device" else size(n)) for name, n in result.facts.items()]
        blocks.append(Table(("text", "number"), rows, ("The message states", "")))
    if result.other_families:
        blocks.append(Text(f"Also in the text: {listed(result.other_families, 8)}.", "muted"))
    return Document(blocks, is_warning=result.family is not None)


def _advice(result: Explanation, most: int) -> Iterator[Block]:
    if not result.remedies:
        yield from (Text(f"- {each}", indented=True) for each in result.advice[:most])
    yield from (Text(each, indented=True) for each in result._findings)
    if result.at_failure and result.at_failure.lines:
        yield Text(peak.in_a_sentence(result.at_failure, result.cell), indented=True)
    for number, remedy in enumerate(result.remedies[:most], start=1):
        yield Text(f"{number}. {remedy.text}", indented=True)
        if remedy.code:
            yield Code(remedy.code)


def checkup(result: Checkup, _: Wording) -> Document:
    blocks = []
    for each in result.findings:
        text = f"{each.level}: {each.message}"
        blocks.append(Text(text) if each.level == "ok" else Text(text, "strong"))
    return Document(blocks)


def notice(result: Notice, _: Wording) -> Document:
    return Document([Text(f"gpumem: {result.text}", "muted")])
