"""What we know of one kind of error."""

import re
from collections.abc import Callable
from typing import NamedTuple

Facts = dict[str, int]


class Details(NamedTuple):
    """What one message says, beyond its kind."""

    facts: Facts
    meaning: str
    advice: tuple[str, ...]


class Family(NamedTuple):
    """Several can have one name. In its words, `$name` is a command or a setting: see `vendors`."""

    name: str
    pattern: re.Pattern[str]
    meaning: str
    advice: tuple[str, ...] = ()
    near: re.Pattern[str] | None = None  # what must be close to words that could mean anything
    read: Callable[[str, str], Details | None] | None = None  # takes the text before, and from here


def squeeze(pattern: str) -> re.Pattern[str]:
    """Compile a pattern, written with spaces for the reader, for text that has none."""
    return re.compile(pattern.replace(" ", ""))


def family(
    name: str,
    wordings: str,
    meaning: str,
    *advice: str,
    near: str | None = None,
    read: Callable[[str, str], Details | None] | None = None,
) -> Family:
    return Family(name, squeeze(wordings), meaning, advice, squeeze(near) if near else None, read)
