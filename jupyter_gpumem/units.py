"""Sizes, counts and durations as people read them."""

from collections.abc import Sequence

KIB, MIB, GIB = 2**10, 2**20, 2**30
_DAY = 24 * 3600


def size(n: float | None) -> str:
    """Three significant digits in binary units: `512 MiB`, `1.50 GiB`."""
    if n is None:
        return "unknown"
    if abs(n) < KIB:
        return f"{n:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        n /= KIB
        if abs(n) < 1023.5 or unit == "TiB":
            break
    if abs(n) < 9.995:
        return f"{n:.2f} {unit}"
    return f"{n:.1f} {unit}" if abs(n) < 99.95 else f"{n:.0f} {unit}"


def round_size(n: int) -> str:
    """Without the zeros that end a fraction: `1.5 GiB`."""
    number, unit = size(n).split()
    return f"{float(number):g} {unit}" if n else "0"


def signed(n: int | None) -> str:
    return f"+{size(n)}" if n is not None and n >= 0 else size(n)


def counted(n: int, noun: str, plural: str = "") -> str:
    return f"1 {noun}" if n == 1 else f"{n:,} {plural or noun + 's'}"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    if seconds < 5400:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.0f} h" if seconds < 2 * _DAY else f"{seconds / _DAY:.0f} days"


def listed(items: Sequence[str], most: int = 3) -> str:
    """`a, b and c`, or `a, b, c and 4 more`."""
    shown = list(items[:most])
    if len(items) > most:
        shown.append(f"{len(items) - most:,} more")
    if len(shown) < 2:
        return "".join(shown)
    return f"{', '.join(shown[:-1])} and {shown[-1]}"
