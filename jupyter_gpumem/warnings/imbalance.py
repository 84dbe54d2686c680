"""Notice when DataParallel overloads its first GPU, or uses a GPU 0 that it should leave alone."""

from collections.abc import Sequence
from typing import NamedTuple

from ..pytorch import allocator
from ..pytorch.parallel import Replication
from ..results.accounts import DeviceAccount
from ..results.cells import CellDevice
from ..results.diagnoses import Alert
from ..results.fixes import Wording
from ..units import MIB
from . import messages

# The first GPU's peak must exceed the others' by both of these.
_LEAST_RATIO = 1.2
_LEAST_GAP = 64 * MIB

_LEAST_GAIN = 0.05  # A smaller share is advised only if it lowers the peak by this fraction.
_MOST_MOVED = 0.8  # The first GPU must keep the rest of its activations.


class _Problem(NamedTuple):
    kind: str
    description: str
    remedy: str


def diagnose(
    replication: Replication,
    touched: Sequence[CellDevice],
    accounts: Sequence[DeviceAccount],
    wording: Wording,
) -> Alert | None:
    problems = (
        _uneven_peaks(replication, touched, wording),
        _problem_on_gpu_zero(replication, accounts, wording),
    )
    kinds = []
    lines = []
    for problem in filter(None, problems):
        kinds.append(problem.kind)
        lines += [problem.description, problem.remedy]
    if not kinds:
        return None
    return Alert("imbalance", lines[0], (replication.devices, *kinds), notes=tuple(lines[1:]))


def _uneven_peaks(
    replication: Replication, touched: Sequence[CellDevice], wording: Wording
) -> _Problem | None:
    by_index = {device.index: device for device in touched}
    used = [by_index[index] for index in replication.devices if index in by_index]
    if len(used) < 2 or used[0].index != replication.devices[0]:
        return None
    first_peak = used[0].peak or 0
    other_peak = max(device.peak or 0 for device in used[1:])
    gap = first_peak - other_peak
    if first_peak < _LEAST_RATIO * other_peak or gap < _LEAST_GAP:
        return None
    if replication.by_a_trainer:
        remedy = messages.trainer_chose_data_parallel(wording)
    else:
        remedy = _advice_on_the_share(replication, used, first_peak, gap)
    return _Problem("uneven", messages.uneven_peaks(used), remedy)


def _advice_on_the_share(
    replication: Replication, used: list[CellDevice], first_peak: int, gap: int
) -> str:
    """Work out the share of each batch that would make the first GPU's peak equal the others'."""
    gpu_count = len(used)
    # Only activations move with the samples. Weights, outputs and their gradients stay.
    fixed = 2 * replication.weights + 2 * replication.gathered // gpu_count
    activations = max(device.rise for device in used[1:]) - fixed
    to_move = gap * (gpu_count - 1) / gpu_count
    if _LEAST_GAIN * first_peak <= to_move < _MOST_MOVED * activations:
        share = (1 - to_move / activations) / gpu_count
        return messages.use_a_smaller_share(share, first_peak - to_move)
    return messages.a_smaller_share_cannot_help(replication)


def _problem_on_gpu_zero(
    replication: Replication, accounts: Sequence[DeviceAccount], wording: Wording
) -> _Problem | None:
    gpu_zero = next((account for account in accounts if account.index == 0), None)
    if gpu_zero is None or not gpu_zero.total:
        return None
    other_gpus = set(replication.devices) - {0}
    remedy = messages.how_to_avoid_gpu_zero(max(1, len(other_gpus)), wording)
    if 0 not in replication.devices:
        if allocator.has_context(0):
            return _Problem("stray", messages.stray_on_gpu_zero(gpu_zero), remedy)
        return None
    held_by_others = (gpu_zero.other_processes or 0) + (gpu_zero.unattributed or 0)
    if gpu_zero.free is not None and held_by_others > gpu_zero.total / 2:
        return _Problem("full", messages.gpu_zero_is_crowded(gpu_zero, held_by_others), remedy)
    return None
