"""What a spill tells the user."""

from ..display.document import Block, Document, Table, Text
from ..results.fixes import Wording
from ..results.spills import Spilled
from ..units import duration, size

HAS_BEGUN = "The GPU is full. Tensors are now spilling into CPU RAM, so this will run more slowly."


def report(result: Spilled, wording: Wording) -> Document:
    if not result.moved and not result._has_finished:
        return Document([Text("Nothing was spilled before the code stopped.", "muted")])
    if result.device is None:
        return Document([Text("Nothing was spilled, because the code hardly used a GPU.", "muted")])
    if not result.moved and not result.spilled:
        return Document([Text(f"Nothing was spilled: {_need(result)}.", "muted")])

    rows = [
        (size(result.moved), "moved between the GPU and CPU RAM"),
        (duration(result.seconds), "spent on moving"),
    ]
    if result.spilled:
        rows.append((size(result.spilled), "still in CPU RAM"))
    blocks: list[Block] = [
        Text(f"Spilled into CPU RAM: {_need(result)}.", "strong"),
        Table(("number", "text"), rows),
    ]
    if result.batch_size:
        blocks.append(Text(f"A batch of {result.batch_size:,} should run at full speed."))
    if result.spilled and not result._is_the_whole_script:
        blocks.append(
            Text(
                "The tensors in CPU RAM still work, but slowly. "
                f"{wording.mention('why')} names them, and {wording.mention('resume')} brings "
                "them back when there is room."
            )
        )
    return Document(blocks)


def _need(result: Spilled) -> str:
    needed = f"the code needed {size(result.need)}"
    if not result._has_finished:
        needed = f"until it stopped, {needed}"
    return f"{needed}, and the GPU had room for {size(result.room)}"
