"""The report of `doctor`."""

from ..display.document import Document, Text
from ..results.diagnoses import Checkup
from ..results.fixes import Wording


def checkup(result: Checkup, _: Wording) -> Document:
    blocks = []
    for each in result.findings:
        text = f"{each.level}: {each.message}"
        blocks.append(Text(text) if each.level == "ok" else Text(text, "strong"))
    return Document(blocks)
