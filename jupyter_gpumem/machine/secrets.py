"""Blank out tokens, keys and passwords in text that is shown or stored."""

import re

_MASK = "***"
_LONGEST_ARGUMENT = 1000
_MOST_ARGUMENTS = 100

_WORDS = (
    r"token|secret|(?<![a-z])pass|passw(?:or)?d|passphrase|pwd|key|auth(?:orization)?|credential"
)
_NAME = rf"[\w.-]*(?:{_WORDS})s?(?![a-z])[\w.-]*"
_FLAG = re.compile(rf"--?{_NAME}", re.IGNORECASE)
_WHAT_LEADS_TO_A_VALUE = rf"""
    (?<![\w.-]){_NAME}
        (?: :\s*[\w\[\]|. ]+=           # token: str = VALUE
          | ["']?\]?\s*[=:]             # token=VALUE, "token": VALUE and env["TOKEN"] = VALUE
          | ["']\s*,(?=\s*["'])         # putenv("TOKEN", "VALUE")
        ) =?\s*
    | (?:(?<!\S)--?|%(?:set_)?env\s+){_NAME}\s+(?!--)
"""
_SECRET = re.compile(
    rf"""(?P<lead>{_WHAT_LEADS_TO_A_VALUE})
        (?: [rbfu]?(?P<quote>\"{{3}}|'{{3}}|["']).*?(?:(?P=quote)|$)
          | (?:Bearer\ )?[^\s&"']+(?:["'].*)? )
    | (?P<user>://[^/\s:@]+:(?=[^@\s]+@) | \bBearer\  | (?<!\S)(?:-u|--user)\ [^\s:]+:)
        [^@\s"']+
    | \b(?:hf_|sk-|gh[opsu]_|github_pat_|xox[abp]-|AKIA|AIza|gsk_)[\w-]{{8,}}
    | \b[0-9a-f]{{32,}}\b""",
    re.IGNORECASE | re.VERBOSE,
)


def masked_line(line: str) -> str:
    """A line of code or of a shell command."""
    return _SECRET.sub(_blanked, line[:_LONGEST_ARGUMENT])


def masked_command(words: list[str]) -> str:
    """A process's arguments, any of which may have spaces."""
    shown = []
    previous = ""
    for word in words[:_MOST_ARGUMENTS]:
        if _FLAG.fullmatch(previous[:100]) and not word.startswith("--"):
            shown.append(_MASK)
        else:
            shown.append(masked_line(word))
        previous = word
    return " ".join(shown)


def _blanked(found: re.Match[str]) -> str:
    lead = found["lead"] or found["user"] or ""
    quote = found["quote"] or ""
    return f"{lead}{quote}{_MASK}{quote}"
