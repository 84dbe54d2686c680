"""Bring pasted text, however it was saved, wrapped or prefixed, into one form.

That form is lower case with no white space at all, since a terminal wraps in mid-word and in
mid-number. It comes in overlapping pieces, so that a long log is not copied at every step.
"""

import os
import re
import unicodedata
from collections.abc import Iterator
from typing import BinaryIO

from ..errors import GpumemError
from ..units import MIB, size

_LARGEST = 512 * MIB
_TOO_LARGE = f"That is over {size(_LARGEST)}. Give the end of it: `tail -c 100M FILE`."
_PIECE = 1 << 18
_OVERLAP = 1 << 14  # more than any message with the end of its traceback
_COLOURS = re.compile(rb"\x1b\[[0-9;]*m")  # many of these make a log look like no text at all
_NOISE = re.compile(
    r"(?:\x1b|\\x1b|\\u001b|\\033|\^\[|[\u241b\ufffd])\[[0-9;?]{0,30}[A-Za-z]|\[[0-9;]{1,12}m"
    r"|[\u200b-\u200f\u00ad\u2060\ufeff\x00\u2500-\u257f`*]"
)
_PREFIX = re.compile(
    r"""(?:[ \t]*(?:
        [#>|]+
      | \[[^\[\]]{1,40}\]:?                                     # [rank0]: [Error] [core.py:330]
      | \([^()]{0,60}pid=\d+[^()]{0,40}\)                       # (Worker pid=12)
      | \d{1,6}:(?!\d\d)                                        # srun and grep -n
      | (?:\d{4}[-/])?\d\d[-/]\d\d[ T]\d\d:\d\d:\d\d[.,\d]{0,10}Z?:?
      | \d\d:\d\d:\d\d[.,\d]{0,10}
      | (?:ERROR|WARNING|INFO|CRITICAL|DEBUG|E)(?=[ \t]|:[ \t]):?
      | [\w.-]{1,40}[ \t]+\|(?=[ \t])                           # docker compose
      | -(?=[ \t])
    )){1,8}""",
    re.VERBOSE,
)
_RANK = re.compile(r"rank ?\d+|pid=\d+|default\d+", re.IGNORECASE)
_SPACED_DIGITS = re.compile(r"(?<=\d)[ \t]+(?=\d)")
_LOOKALIKES = str.maketrans("‘’“”。", "''\"\".")


def read(stream: BinaryIO) -> str:
    """The text of a file in any common encoding."""
    import charset_normalizer  # a kernel never needs it

    if stream.seekable() and stream.seek(0, os.SEEK_END) - stream.seek(0) > _LARGEST:
        raise GpumemError(_TOO_LARGE)
    data = stream.read(_LARGEST + 1)
    if len(data) > _LARGEST:
        raise GpumemError(_TOO_LARGE)
    text = charset_normalizer.from_bytes(_COLOURS.sub(b"", data)).best()
    if text is None:
        raise GpumemError("That is not text in any known encoding. Is it compressed, or a picture?")
    return str(text)


def check_size(log: str) -> None:
    if len(log) > _LARGEST:
        raise GpumemError(_TOO_LARGE)


def squeezed(log: str) -> Iterator[str]:
    tail, start = "", 0
    while start < len(log):
        end = start + _PIECE
        if end < len(log):  # end the piece with a line, unless it is one endless line
            end = max(log.rfind("\n", start, end), log.rfind("\r", start, end)) + 1 or end
        tail = tail[-_OVERLAP:] + _squeeze(log[start:end])
        yield tail
        start = end


def _squeeze(text: str) -> str:
    if not text.isascii():
        # One character at a time, since normalising a run of combining marks takes quadratic time.
        plain = {ord(each): unicodedata.normalize("NFKC", each) for each in set(text)}
        text = text.translate(plain | _LOOKALIKES)
    text = _NOISE.sub("", text).replace("\\n", "\n").replace("&gt;", ">").replace("&nbsp;", " ")
    by_rank: dict[str, list[str]] = {}  # the ranks of a job interleave their lines
    rank = ""
    for line in text.splitlines():
        if prefix := _PREFIX.match(line):
            line = line[prefix.end() :]
            if found := _RANK.search(prefix[0]):
                rank = found[0]
        by_rank.setdefault(rank, []).append(line)
    joined = "\n".join(line for lines in by_rank.values() for line in lines)
    return "".join(_SPACED_DIGITS.sub("|", joined).lower().split())
