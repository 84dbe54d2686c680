"""Write sizes, counts, durations and lists as people read them."""

from collections.abc import Sequence

KIB = 2**10
MIB = 2**20
GIB = 2**30

_MINUTE = 60
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR


def size(amount: float | None) -> str:
    """Write bytes with three significant digits, in binary units: `512 MiB`, `1.50 GiB`."""
    if amount is None:
        return "unknown"
    if abs(amount) < KIB:
        return f"{amount:.0f} B"
    # Each limit is the least number that would be rounded up to the next form.
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        amount /= KIB
        if abs(amount) < 1023.5 or unit == "TiB":
            break
    if abs(amount) < 9.995:
        return f"{amount:.2f} {unit}"
    if abs(amount) < 99.95:
        return f"{amount:.1f} {unit}"
    return f"{amount:.0f} {unit}"


def round_size(amount: int) -> str:
    """Write bytes without the zeros that end a fraction: `1.5 GiB`."""
    if amount == 0:
        return "0"
    number, unit = size(amount).split()
    return f"{float(number):g} {unit}"


def signed(change: int | None) -> str:
    if change is not None and change >= 0:
        return f"+{size(change)}"
    return size(change)


def counted(count: int, noun: str, plural: str = "") -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * _MINUTE:
        return f"{seconds / _MINUTE:.0f} min"
    if seconds < 2 * _DAY:
        return f"{seconds / _HOUR:.0f} h"
    return f"{seconds / _DAY:.0f} days"


def listed(items: Sequence[str], most: int = 3) -> str:
    """Write `a, b and c`, or `a, b, c and 4 more`."""
    shown = list(items[:most])
    if len(items) > most:
        shown.append(f"{len(items) - most:,} more")
    if len(shown) < 2:
        return "".join(shown)
    return f"{', '.join(shown[:-1])} and {shown[-1]}"
