"""What NVML shows, which cards CUDA sees, and what is wasted on them."""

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
from ..units import counted, size


def check_nvml(reading: Reading) -> Iterator[Finding]:
    build = installed_build()
    if reading.problem and build and (build.hip or build.xpu):
        yield Finding("ok", f"Whole cards are not shown: {nvml.why_not_installed()}.")
        return
    if reading.problem:
        yield Finding("error", f"The cards cannot be read: {reading.problem}.")
        return
    if nvml.has_old_bindings():
        yield Finding(
            "warning",
            "An old `pynvml`, such as nvidia-ml-py3's, has replaced NVIDIA's, so less is known of "
            "the cards. Uninstall it, and run `pip install --force-reinstall nvidia-ml-py`.",
        )
    notes = (note for device in own_account.devices(reading) for note in device.notes)
    limits = [Finding("warning", f"{note}.") for note in dict.fromkeys(notes)]
    yield from limits or [Finding("ok", f"NVML shows {counted(len(reading.cards), 'card')}.")]


def check_mask(reading: Reading) -> Iterator[Finding]:
    text = os.environ.get(MASK)
    setting = f"{MASK} is not set" if text is None else f"{MASK} is {text!r}"
    if not reading.cards or "MIG-" in (text or "") or any(card.is_mig for card in reading.cards):
        return
    parsed = mask.Mask(list(reading.cards), None, False)
    if text is not None:
        parsed = mask.parse(text, reading.cards)
    if _was_set_too_late(text, parsed):
        yield Finding(
            "error",
            f"{setting}, but that was too late: CUDA had started with other cards. "
            "Restart, and set it before the first torch.cuda call.",
        )
    if not parsed.cards and parsed.invalid in (None, "-1"):
        yield Finding("warning", f"{setting}, which hides every card.")
    elif parsed.invalid:
        yield Finding(
            "error",
            f"{setting}, and {parsed.invalid!r} is invalid or repeated on this machine of "
            f"{counted(len(reading.cards), 'card')}, so CUDA sees {len(parsed.cards)}.",
        )
    elif parsed.by_number and not mask.orders_agree(reading.cards):
        yield Finding(
            "warning",
            f"{setting}, and the cards differ, so these numbers may not be nvidia-smi's. "
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or use UUIDs.",
        )
    elif not _was_set_too_late(text, parsed):
        yield Finding("ok", f"{setting}: {counted(len(parsed.cards), 'card')} visible.")


def _was_set_too_late(text: str | None, parsed: mask.Mask) -> bool:
    if cuda_driver.start.seen:
        return cuda_driver.start.mask != text
    uuids = [device.uuid for device in allocator.devices()]
    count = len(uuids) or cuda_driver.visible_count()
    if text is None or count is None:
        return False
    if uuids and not parsed.by_number:
        return uuids != [card.uuid for card in parsed.cards]
    return count != len(parsed.cards)


def check_use(reading: Reading, wording: Wording) -> Iterator[Finding]:
    uses = own_account.uses()
    working = {
        index for index, level in enumerate(allocator.counters()) if level.peak or level.turnover
    }
    for device in own_account.devices(reading):
        is_stray = any(u.number == device.index and u.has_context for u in uses)
        if working and is_stray and device.index not in working:
            yield Finding(
                "warning",
                f"This process has a stray context on {device.label} ({size(device.overhead)}) and "
                f"no tensors there. Only a restart removes it; "
                f"{wording.mention('pick')} prevents it.",
            )
    for advice in frameworks.greedy():
        yield Finding("warning", advice)
    for each in gpu_processes.identify(reading).processes:
        if each.kind == "orphan":
            yield Finding(
                "warning",
                f"Process {each.pid} is dead, and its orphaned children keep {size(each.bytes)} on "
                f"GPU {each.nvml_index}: {wording.mention('kill', each.pid)} ends them.",
            )
