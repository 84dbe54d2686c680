"""Bring pasted text, however it was saved, wrapped or prefixed, into one form.

That form is lower case with no white space at all, since a terminal wraps in mid-word and in
mid-number. It comes in overlapping pieces, so a log of any length takes bounded memory.
"""

import codecs
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import BinaryIO

_PIECE = 1 << 18
_OVERLAP = 1 << 14  # more than any message with the end of its traceback
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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


def decoded(stream: BinaryIO) -> Iterator[str]:
    """The text of a file in UTF-8, UTF-16, UTF-32 or GBK, with or without a byte order mark."""
    data = stream.read(_PIECE)
    if wide := _wide_encoding(data):
        decoder = codecs.getincrementaldecoder(wide)("replace")
        while data:
            yield decoder.decode(data)
            data = stream.read(_PIECE)
    while data:
        data += stream.readline(_PIECE)
        yield "".join(map(_decode_line, data.splitlines(keepends=True)))
        data = stream.read(_PIECE)


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _BOMS:
        if start.startswith(mark):
            return encoding
    even, odd = start[:4096:2].count(0), start[1:4096:2].count(0)
    if max(even, odd) > min(len(start), 4096) / 8 and min(even, odd) < max(even, odd) / 2:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def _decode_line(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        pass
    # In Windows' Western encoding, a no-break space would pair with the next letter as GBK.
    is_western = b"\xa0" in line and not re.search(rb"[\x81-\xfe][\xa1-\xfe]", line)
    return line.decode("cp1252" if is_western else "gb18030", "replace")


def in_pieces(text: str) -> Iterator[str]:
    return (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))


def squeezed(pieces: Iterable[str]) -> Iterator[str]:
    tail = unfinished = ""
    for piece in pieces:
        text = unfinished + piece
        cut = max(text.rfind("\n"), text.rfind("\r")) + 1
        if len(text) - cut > _PIECE:  # one endless line
            cut = len(text)
        text, unfinished = text[:cut], text[cut:]
        if len(piece) < _PIECE // 8:  # the last piece: only a whole message should be seen
            text, unfinished = text + unfinished, ""
        tail = tail[-_OVERLAP:] + _squeeze(text)
        yield tail
    if unfinished:
        yield tail[-_OVERLAP:] + _squeeze(unfinished)


def _squeeze(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).translate(_LOOKALIKES)
    text = _NOISE.sub("", text).replace("\\n", "\n").replace("&gt;", ">").replace("&nbsp;", " ")
    by_rank: dict[str, list[str]] = {}  # the ranks of a job interleave their lines
    rank = ""
    for line in text.splitlines():
        if prefix := _PREFIX.match(line):
            found = _RANK.search(prefix[0])
            rank, line = found[0] if found else rank, line[prefix.end() :]
        by_rank.setdefault(rank, []).append(line)
    joined = "\n".join(line for lines in by_rank.values() for line in lines)
    return "".join(_SPACED_DIGITS.sub("|", joined).lower().split())
