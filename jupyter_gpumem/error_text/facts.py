"""Read the numbers that an out-of-memory message states, from its squeezed text."""

import re

from .log_text import any_of

Facts = dict[str, int]

# This matches "1.50 gib", "4,096 bytes" and "1,5 gb". Its two groups are the number and the unit.
SIZE = r"(\d{1,20} (?:,\d{3}){0,6} (?:\.\d{0,6} | ,\d{1,2})?) (bytes | [kmgtpe]i?b | b(?![a-z]))"
_UNIT_INITIALS = "bkmgtpe"
_THOUSANDS_SEPARATOR = re.compile(r",(?=\d{3})")
_MEANS_UNKNOWN = 2**63  # PyTorch prints an unsigned -1 as 17179869184.00 GiB.
_LONGEST_MESSAGE = 4000

_START_OF_A_MESSAGE = any_of("out of memory", "tried to allocate")
_REQUESTED = any_of(
    f"(?:tried|trying|unable|memory) to allocate (?:more than)? {SIZE}",
    f"requested:? {SIZE}",
    f"memory allocating {SIZE}",
)
_FREE = any_of(f"(?:free|available):? {SIZE}", f"{SIZE} (?:free|available)")

# PyTorch has reworded its message several times, and cudaMallocAsync has a message of its own.
_PYTORCH_SIZES = {
    "total": any_of(
        f"{SIZE} total capacity",
        f"total capaci?ty of {SIZE}",  # PyTorch 2.1 misspells this.
        f"device limit: {SIZE}",
    ),
    "free": any_of(rf"{SIZE} (?:is)? free (?!\(acc)", rf"free \(according to cuda\): {SIZE}"),
    "process": any_of(f"this process has {SIZE} memory in use"),
    "allowed": any_of(f"{SIZE} allowed", rf"memory fraction\): {SIZE}"),
    "allocated": any_of(
        f"{SIZE} already allocated",
        f"{SIZE} is allocated by py",
        f"currently allocated: {SIZE}",
    ),
    "private_pools": any_of(f"{SIZE} allocated in private pools"),
    "reserved": any_of(f"{SIZE} reserved in total"),
}
_UNUSED_CACHE = any_of(f"{SIZE} cached", f"{SIZE} is reserved by pytorch but un")
_DEVICE = any_of(r"gpu (\d{1,3}) (?:[;,]|has)", r"on device (\d{1,3}) would")
_OTHER_PROCESS = any_of(rf"process (\d{{1,10}}) has {SIZE} memory in use")


def message_at(text: str, start: int) -> str:
    """Cut out the message that starts here, without the next one, which has other numbers."""
    message = text[start : start + _LONGEST_MESSAGE]
    # This message's own opening words must not be taken for the start of the next.
    request = _REQUESTED.search(message, 0, 200)
    end_of_opening = request.end() if request else 80
    next_message = _START_OF_A_MESSAGE.search(message, end_of_opening)
    if next_message:
        return message[: next_message.start()]
    return message


def of_request(message: str) -> Facts:
    """Read only the size that was requested."""
    requested = _size_in(message[:300], _REQUESTED)
    if requested is None:
        return {}
    return {"requested": requested}


def of_any_report(message: str) -> Facts:
    facts = of_request(message)
    free = _size_in(message, _FREE)
    if free is not None:
        facts["free"] = free
    return facts


def of_pytorch_oom(message: str) -> Facts:
    facts = of_request(message)
    for name, pattern in _PYTORCH_SIZES.items():
        amount = _size_in(message, pattern)
        if amount is not None:
            facts[name] = amount
    unused = _size_in(message, _UNUSED_CACHE)
    if unused is not None and "allocated" in facts:
        facts.setdefault("reserved", facts["allocated"] + unused)
    device = _DEVICE.search(message)
    if device:
        facts["device"] = int(device[1] or device[2])
    return facts


def other_processes(message: str) -> dict[int, int]:
    """Map the pid of each process that PyTorch's message lists to its bytes."""
    sizes = {}
    for pid, number, unit in _OTHER_PROCESS.findall(message):
        amount = in_bytes(number, unit)
        if amount is not None:
            sizes[int(pid)] = amount
    return sizes


def in_bytes(number: str, unit: str) -> int | None:
    """Convert the two groups of `SIZE`. The result is None where the size stands for "unknown"."""
    number = _THOUSANDS_SEPARATOR.sub("", number).replace(",", ".")
    amount = round(float(number) * 1024 ** _UNIT_INITIALS.index(unit[0]))
    return amount if amount < _MEANS_UNKNOWN else None


def _size_in(message: str, pattern: re.Pattern[str]) -> int | None:
    match = pattern.search(message)
    if match is None:
        return None
    # Each wording has its own pair of groups, and only the pair that matched has text.
    number, unit = [group for group in match.groups() if group]
    return in_bytes(number, unit)
