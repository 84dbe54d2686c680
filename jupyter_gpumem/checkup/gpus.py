"""Check what NVML can read, which GPUs CUDA sees, and what wastes their memory."""

import os
from collections.abc import Iterator

from ..machine import frameworks, gpu_processes, mask, nvml
from ..machine.mask import MASK
from ..machine.nvml import Reading
from ..machine.torch_build import installed_build
from ..pytorch import allocator, cuda_driver
from ..results.diagnoses import Finding
from ..results.fixes import Wording
from ..tracking import own_account
from . import messages


def check_nvml(reading: Reading) -> Iterator[Finding]:
    if reading.problem:
        build = installed_build()
        if build and (build.hip or build.xpu):
            yield Finding("ok", messages.nvml_is_not_expected(nvml.why_not_installed()))
        else:
            yield Finding("error", messages.nvml_failed(reading.problem))
        return
    if nvml.has_old_bindings():
        yield Finding("warning", messages.OLD_PYNVML)
    notes: list[str] = []
    for device in own_account.devices(reading):
        notes += device.notes
    for note in dict.fromkeys(notes):
        yield Finding("warning", f"{note}.")
    if not notes:
        yield Finding("ok", messages.nvml_works(len(reading.cards)))


def check_visible_gpus(reading: Reading) -> Iterator[Finding]:
    setting = os.environ.get(MASK)
    uses_mig = "MIG-" in (setting or "") or any(card.is_mig for card in reading.cards)
    if uses_mig or not reading.cards:
        return
    if setting is None:
        visible = mask.Mask(list(reading.cards), None, False)
    else:
        visible = mask.parse(setting, reading.cards)

    is_too_late = _was_set_too_late(setting, visible)
    if is_too_late:
        yield Finding("error", messages.mask_was_set_too_late(setting))
    if not visible.cards and visible.invalid in (None, "-1"):
        yield Finding("warning", messages.mask_hides_every_gpu(setting))
    elif visible.invalid:
        yield Finding("error", messages.mask_is_invalid(setting, visible, len(reading.cards)))
    elif visible.by_number and not mask.orders_agree(reading.cards):
        yield Finding("warning", messages.mask_is_ambiguous(setting))
    elif not is_too_late:
        yield Finding("ok", messages.mask_is_fine(setting, len(visible.cards)))


def _was_set_too_late(setting: str | None, visible: mask.Mask) -> bool:
    if cuda_driver.start.seen:
        return cuda_driver.start.mask != setting
    # We did not see CUDA start, so we compare the GPUs that it has with those that the mask names.
    uuids = [device.uuid for device in allocator.devices()]
    count = len(uuids) or cuda_driver.visible_count()
    if setting is None or count is None:
        return False
    if uuids and not visible.by_number:
        return uuids != [card.uuid for card in visible.cards]
    return count != len(visible.cards)


def check_for_waste(reading: Reading, wording: Wording) -> Iterator[Finding]:
    yield from _check_for_stray_contexts(reading, wording)
    for advice in frameworks.greedy():
        yield Finding("warning", advice)
    for process in gpu_processes.identify(reading).processes:
        if process.kind == "orphan":
            yield Finding("warning", messages.orphan(process, wording))


def _check_for_stray_contexts(reading: Reading, wording: Wording) -> Iterator[Finding]:
    """A context is stray if this process has allocated tensors only on other GPUs."""
    with_a_context = {use.number for use in own_account.uses() if use.has_context}
    with_tensors = set()
    for index, level in enumerate(allocator.counters()):
        if level.peak or level.turnover:
            with_tensors.add(index)
    if not with_tensors:
        return
    for device in own_account.devices(reading):
        if device.index in with_a_context - with_tensors:
            yield Finding("warning", messages.stray_context(device, wording))
