"""DataParallel's two surprises: it loads its first card most, and it uses GPU 0 regardless."""

from collections.abc import Sequence

from ..pytorch import allocator
from ..pytorch.card_names import card_name
from ..pytorch.parallel import Replication
from ..results.accounts import DeviceAccount
from ..results.cells import CellDevice
from ..results.diagnoses import Alert
from ..results.fixes import Wording
from ..units import MIB, listed, size

_UNEVEN = 1.2
_LEAST_GAP = 64 * MIB
_LEAST_GAIN = 0.05


def diagnose(
    seen: Replication,
    touched: Sequence[CellDevice],
    cards: Sequence[DeviceAccount],
    wording: Wording,
) -> Alert | None:
    by_index = {device.index: device for device in touched}
    used = [by_index[index] for index in seen.devices if index in by_index]
    findings = dict(
        each for each in (_uneven(seen, used, wording), _on_gpu_zero(seen, cards, wording)) if each
    )
    if not findings:
        return None
    headline, *notes = (line for lines in findings.values() for line in lines)
    return Alert("imbalance", headline, (seen.devices, *findings), notes=tuple(notes))


def _uneven(
    seen: Replication, used: list[CellDevice], wording: Wording
) -> tuple[str, list[str]] | None:
    if len(used) < 2 or used[0].index != seen.devices[0]:
        return None
    first, other = used[0].peak or 0, max(device.peak or 0 for device in used[1:])
    if first < _UNEVEN * other or first - other < _LEAST_GAP:
        return None
    peaks = listed([f"{size(device.peak)} on {card_name(device.index)}" for device in used], 8)
    headline = f"DataParallel loads its first card most: the peaks were {peaks}."
    if seen.by_a_trainer:
        return "uneven", [
            headline,
            "Trainer uses it whenever it sees several cards. For one card, restart and run "
            f"{wording.mention('pick')} first; for even loads, start a script with `torchrun`.",
        ]
    count, gap = len(used), first - other
    # Only activations move with a share: not the weights, the outputs, or their gradients.
    movable = max(d.rise for d in used[1:]) - 2 * seen.weights - 2 * seen.gathered // count
    moved = gap * (count - 1) / count
    if moved < 0.8 * movable and moved >= _LEAST_GAIN * first:
        share = (1 - moved / movable) / count
        return "uneven", [
            headline,
            f"`jupyter_gpumem.BalancedDataParallel(model, first_share={share:.2f})` would lower "
            f"the highest peak to about {size(first - moved)}.",
        ]
    return "uneven", [
        headline,
        f"A smaller share would not help: it gathers {size(seen.gathered)} of outputs and trains "
        f"{size(seen.weights)} of weights. Compute the loss inside `forward`, or use "
        "DistributedDataParallel.",
    ]


def _on_gpu_zero(
    seen: Replication, cards: Sequence[DeviceAccount], wording: Wording
) -> tuple[str, list[str]] | None:
    zero = next((card for card in cards if card.index == 0), None)
    other_cards = [index for index in seen.devices if index != 0]
    pick = wording.mention("pick", max(1, len(other_cards)))
    remedy = f"To keep off it, restart and run {pick} first, or set CUDA_VISIBLE_DEVICES."
    if zero is None or not zero.total:
        return None
    if 0 not in seen.devices and allocator.has_context(0):
        taken = size(None if zero.overhead is None else zero.overhead + (zero.allocated or 0))
        return "stray", [
            f"{card_name(0)} is not among DataParallel's cards, yet this kernel has {taken} on it; "
            f"{size(zero.free)} is free there.",
            remedy,
        ]
    taken_by_others = (zero.other_processes or 0) + (zero.unattributed or 0)
    if 0 in seen.devices and zero.free is not None and taken_by_others > zero.total / 2:
        return "full", [
            f"DataParallel uses {card_name(0)} although other processes hold "
            f"{size(taken_by_others)} of its "
            f"{size(zero.total)}; {size(zero.free)} is free.",
            remedy,
        ]
    return None
