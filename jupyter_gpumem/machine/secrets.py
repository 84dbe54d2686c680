"""Blank out tokens, keys and passwords in text that is shown or stored."""

import functools
import re

_BLANK = "***"
_LONGEST_ARGUMENT = 1000
_LONGEST_FLAG = 100
_MOST_ARGUMENTS = 100

_SECRET_WORDS = (
    r"token|secret|(?<![a-z])pass|passw(?:or)?d|passphrase|pwd|key|auth(?:orization)?|credential"
)
_SECRET_NAME = rf"[\w.-]*(?:{_SECRET_WORDS})s?(?![a-z])[\w.-]*"
_BEFORE_A_VALUE = rf"""
    (?<![\w.-]){_SECRET_NAME}
        (?: :\s*[\w\[\]|. ]+=           # token: str = VALUE
          | ["']?\]?\s*[=:]             # token=VALUE, "token": VALUE and env["TOKEN"] = VALUE
          | ["']\s*,(?=\s*["'])         # putenv("TOKEN", "VALUE")
        ) =?\s*
    | (?:(?<!\S)--?|%(?:set_)?env\s+){_SECRET_NAME}\s+(?!--)  # --token VALUE and %env TOKEN VALUE
"""
_VALUE = r"""
    [rbfu]?(?P<quote>\"{3}|'{3}|["']).*?(?:(?P=quote)|$)
    | (?:Bearer\ )?[^\s&"']+(?:["'].*)?
"""
_BEFORE_A_PASSWORD = r"""
    ://[^/\s:@]+:(?=[^@\s]+@)           # https://user:PASSWORD@example.org
    | \bBearer[ ]
    | (?<!\S)(?:-u|--user)\ [^\s:]+:    # curl -u user:PASSWORD
"""
_SECRET = rf"""
    (?P<before_value>{_BEFORE_A_VALUE})(?:{_VALUE})
    | (?P<before_password>{_BEFORE_A_PASSWORD})[^@\s"']+
    | \b(?:hf_|sk-|gh[opsu]_|github_pat_|xox[abp]-|AKIA|AIza|gsk_)[\w-]{{8,}}  # Vendors' keys
    | \b[0-9a-f]{{32,}}\b
"""


# The two patterns take milliseconds to compile, so that waits until they are needed.
@functools.cache
def _secret_pattern() -> re.Pattern[str]:
    return re.compile(_SECRET, re.IGNORECASE | re.VERBOSE)


@functools.cache
def _secret_flag_pattern() -> re.Pattern[str]:
    return re.compile(rf"--?{_SECRET_NAME}", re.IGNORECASE)


def masked_line(line: str) -> str:
    """Blank out the secrets in a line of code or of a shell command."""
    return _secret_pattern().sub(_blanked, line[:_LONGEST_ARGUMENT])


def masked_command(words: list[str]) -> str:
    """Join a process's arguments, without their secrets. An argument may contain spaces."""
    shown = []
    previous = ""
    for word in words[:_MOST_ARGUMENTS]:
        follows_a_secret_flag = _secret_flag_pattern().fullmatch(previous[:_LONGEST_FLAG])
        if follows_a_secret_flag and not word.startswith("--"):
            shown.append(_BLANK)
        else:
            shown.append(masked_line(word))
        previous = word
    return " ".join(shown)


def _blanked(match: re.Match[str]) -> str:
    groups = match.groupdict(default="")
    quote = groups["quote"]
    return f"{groups['before_value']}{groups['before_password']}{quote}{_BLANK}{quote}"
