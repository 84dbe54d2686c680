"""Compare a report with its recorded text, so that a change of wording shows in review.

With GPUMEM_UPDATE_SNAPSHOTS=1, the tests record what they see.
"""

import os
import re

from .machine import TESTS

_VARYING = {
    r"\b\d+(\.\d+)? (ms|s|min)\b": "TIME",
    r"In\[\d+\]": "In[N]",
    r"Out\[\d+\]": "Out[N]",
    r"[ \t]+$": "",
    # The width of a column depends on the text that has just been masked.
    r"(?<=\S)  +": "  ",
}


def check(name, text, varying=None):
    """`varying` maps more regular expressions to what stands in for their matches."""
    for pattern, stand_in in {**(varying or {}), **_VARYING}.items():
        text = re.sub(pattern, stand_in, text, flags=re.MULTILINE)
    text = text.rstrip() + "\n"
    path = TESTS / "snapshots" / f"{name}.txt"
    if os.environ.get("GPUMEM_UPDATE_SNAPSHOTS"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")
    assert text == path.read_text("utf-8")
