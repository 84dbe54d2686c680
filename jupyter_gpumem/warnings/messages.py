"""What the warnings say."""

from ..display.document import Block, Document, Text
from ..holders.messages import holder_table
from ..results.diagnoses import Alert
from ..results.fixes import Wording


def alert(warning: Alert, wording: Wording) -> Document:
    blocks: list[Block] = [Text(warning.headline, "strong")]
    if warning.holders:
        blocks.append(holder_table(warning.holders, wording))
    blocks += [Text(note, indented=True) for note in warning.notes]
    return Document(blocks, is_warning=True)
