"""The numbers that an error message states, from its squeezed text."""

import re

from .family import Facts, squeeze

AMOUNT = r"(\d{1,20}(?:,\d{3}){0,6}(?:\.\d{0,6}|,\d{1,2})?)(bytes|[kmgtpe]i?b|b(?![a-z]))"
_MEANS_UNKNOWN = 2**63  # PyTorch prints an unsigned -1 as 17179869184.00 GiB
_LONGEST_MESSAGE = 4000
_NEXT_MESSAGE = squeeze("out of memory|tried to allocate")


def _with_amount(wordings: str) -> re.Pattern[str]:
    return squeeze(wordings.replace("#", AMOUNT))


_REQUESTED = _with_amount(
    "(?:tried|trying|unable|memory) to allocate(?: more than)? #|requested:? #|memory allocating #"
)
_PYTORCH = {
    "total": _with_amount("# total capacity|total capaci?ty of #|device limit: #"),
    "free": _with_amount(r"# (?:is )?free(?!\(acc)|free \(according to cuda\): #"),
    "process": _with_amount("this process has # memory in use"),
    "allowed": _with_amount(r"# allowed|memory fraction\): #"),
    "allocated": _with_amount("# already allocated|# is allocated by py|currently allocated: #"),
    "private_pools": _with_amount("# allocated in private pools"),
    "reserved": _with_amount("# reserved in total"),
}
_FREE = _with_amount("(?:free|available):? #|# (?:free|available)")
_UNUSED = _with_amount("# cached|# is reserved by pytorch but un")
_DEVICE = squeeze(r"gpu (\d{1,3})(?:[;,]|has)|on device (\d{1,3}) would")
_OTHER_PROCESS = _with_amount(r"process (\d{1,10}) has # memory in use")


def message_at(text: str, start: int) -> str:
    """The message that starts here, without the next one, whose numbers are not its own."""
    message = text[start : start + _LONGEST_MESSAGE]
    request = _REQUESTED.search(message, 0, 200)
    following = _NEXT_MESSAGE.search(message, request.end() if request else 80)
    return message[: following.start()] if following else message


def requested(message: str) -> Facts:
    amount = _amount(_REQUESTED.search(message, 0, 300))
    return {} if amount is None else {"requested": amount}


def of_any_report(message: str) -> Facts:
    facts = requested(message)
    if (free := _amount(_FREE.search(message))) is not None:
        facts["free"] = free
    return facts


def of_pytorch_oom(message: str) -> Facts:
    facts = requested(message)
    for name, pattern in _PYTORCH.items():
        if (amount := _amount(pattern.search(message))) is not None:
            facts[name] = amount
    unused = _amount(_UNUSED.search(message))
    if unused is not None and "allocated" in facts:
        facts.setdefault("reserved", facts["allocated"] + unused)
    if device := _DEVICE.search(message):
        facts["device"] = int(device[1] or device[2])
    return facts


def other_processes(message: str) -> dict[int, int]:
    found = {int(m[1]): amount_of(m[2], m[3]) for m in _OTHER_PROCESS.finditer(message)}
    return {pid: amount for pid, amount in found.items() if amount is not None}


def _amount(match: re.Match[str] | None) -> int | None:
    if match is None:
        return None
    number, unit = (group for group in match.groups() if group)  # of the wording that matched
    return amount_of(number, unit)


def amount_of(number: str, unit: str) -> int | None:
    number = re.sub(r",(?=\d{3})", "", number).replace(",", ".")
    amount = round(float(number) * 1024 ** "bkmgtpe".index(unit[0]))
    return amount if amount < _MEANS_UNKNOWN else None
