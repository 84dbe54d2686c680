"""Tables that people paste in place of an error: `nvidia-smi`, and `memory_summary()`."""

from ..units import GIB, MIB, counted, listed, size
from .facts import AMOUNT, amount_of
from .family import Details, family, squeeze

_SMI_HEADER = squeeze(r"nvidia-smi \d{3}\.")
_SMI_CARD = squeeze(r"\|(\d{1,7})mib / (\d{1,7})mib\|")
# Two numbers with only spaces between them have been parted by a bar.
_SMI_PROCESS = squeeze(
    r"(\d{1,2})(?:n/a n/a|(?:\|\d{1,3}){0,2}\|)(\d{1,8})"
    r"(?:c\+g|m\+c|c|g)[^|]{1,100}?\|?(\d{1,6})mib\|"
)
_SMI_NO_SIZE = squeeze(r"\d(?:c\+g|c|g)[^|]{1,100}n/a\|")
_UNLISTED = 512 * MIB  # the driver's own reserve can be nearly this much
_SUMMARY_ROWS = {
    "allocated": squeeze(rf"allocated memory \| {AMOUNT}"),
    "reserved": squeeze(rf"reserved memory \| {AMOUNT}"),
    "unreleasable": squeeze(rf"non-releasable memory \| {AMOUNT}"),
}
_SUMMARY_ERRORS = squeeze(r"ooms: (\d{1,9})")


def _nvidia_smi(before: str, message: str) -> Details:
    """From the last row of a card, back to its table's header if that was pasted too."""
    table = _SMI_HEADER.split(before)[-1] + _SMI_HEADER.split(message, maxsplit=1)[0]
    cards = [(int(used) * MIB, int(total) * MIB) for used, total in _SMI_CARD.findall(table)]
    index = max(range(len(cards)), key=lambda each: cards[each][0] / max(1, cards[each][1]))
    used, total = cards[index]
    rows = _SMI_PROCESS.findall(table.partition("processes:")[2])
    here = {pid: int(n) * MIB for card, pid, n in rows if len(cards) == 1 or int(card) == index}
    name = "The card" if len(cards) == 1 else f"GPU {index}, the fullest,"
    meaning, advice = f"{name} has {size(used)} of its {size(total)} in use", []
    if here:
        ranked = sorted(here, key=lambda pid: -here[pid])
        meaning += f", by {listed([f'pid {pid} ({size(here[pid])})' for pid in ranked])}"
        advice.append("$processes names their notebooks. In your own, $why says what holds it.")
    if _SMI_NO_SIZE.search(table.partition("processes:")[2]):
        meaning += ". Its processes are listed without their sizes, as on Windows"
    elif used - sum(here.values()) > _UNLISTED and "processes:" in table:
        meaning += f". {size(used - sum(here.values()))} of that has no listed process"
        advice.append(
            "That is the surviving children of a killed process, or another container. "
            "$processes finds the first kind, and $kill ends them."
        )
    if not advice:
        advice.append(
            "$processes says who has it." if used > _UNLISTED else "It is as good as empty."
        )
    facts = {"total": total, "free": max(0, total - used), "device": index}
    return Details(facts, f"{meaning}.", tuple(advice))


def _memory_summary(_: str, message: str) -> Details | None:
    rows = {name: pattern.search(message) for name, pattern in _SUMMARY_ROWS.items()}
    sizes = {name: amount_of(row[1], row[2]) or 0 for name, row in rows.items() if row}
    if "allocated" not in sizes or "reserved" not in sizes:
        return None
    allocated, reserved, stuck = sizes["allocated"], sizes["reserved"], sizes.get("unreleasable", 0)
    releasable = max(0, reserved - allocated - stuck)
    meaning = f"Live tensors take {size(allocated)} of the {size(reserved)} that is reserved"
    meaning += f", and {size(stuck)} is fragmented." if stuck >= MIB else "."
    if (errors := _SUMMARY_ERRORS.search(message)) and int(errors[1]):
        meaning += f" It counts {counted(int(errors[1]), 'out-of-memory error')}."
    advice = [f"`empty_cache()` would give back {size(releasable)}."]
    if releasable <= reserved / 50:
        advice = ["`empty_cache()` cannot help."]
    if allocated >= reserved / 2:
        advice.append("$why says what holds the tensors.")
    if stuck >= max(reserved / 10, GIB / 8):
        advice.append("`$allocator=expandable_segments:True` prevents fragmentation.")
    return Details({"allocated": allocated, "reserved": reserved}, meaning, tuple(advice))


REPORTS = (
    family(
        "memory_summary",
        "pytorch (?:cuda|xpu) memory summary",
        "This is the start of a `memory_summary()`, without its figures.",
        "Paste the whole table, or run $why in the notebook.",
        read=_memory_summary,
    ),
    family("nvidia_smi", _SMI_CARD.pattern, "", read=_nvidia_smi),
)
