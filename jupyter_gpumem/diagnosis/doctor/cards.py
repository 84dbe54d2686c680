"""Check the set-up, without importing PyTorch or starting CUDA."""

import os
import re
import sys
from collections.abc import Iterator

from ..pytorch import allocator, cuda_driver, memory_map, runtime
from ..results.diagnoses import Checkup, Finding
from ..results.fixes import Wording
from ..system import mask, nvml_thread
from ..system.mask import MASK
from ..system.nvml import Reading
from ..tracking import gpu_processes, own_account
from ..units import counted, size
from . import frameworks

_ALLOCATOR_OPTIONS = {
    "backend": "native|cudaMallocAsync",
    "expandable_segments": "True|False",
    "max_split_size_mb": r"2[1-9]|[3-9]\d|[1-9]\d{2,}",  # it must exceed the 20 MiB large buffer
    "max_non_split_rounding_mb": r"\d+",
    "garbage_collection_threshold": r"0?\.\d+",
    "roundup_power2_divisions": r"\d+|\[.*\]",
    "release_lock_on_cudamalloc": "True|False",
    "per_process_memory_fraction": r"[\d.]+",
    "large_segment_size_mb": r"\d+",
    "graph_capture_record_stream_reuse": "True|False",
    "throw_on_cudamalloc_oom": "True|False",
}


def check_up(wording: Wording) -> Checkup:
    reading = nvml_thread.read()
    checks = (_build(), _nvml(reading), _mask(reading), _allocator(), _use(reading, wording))
    return Checkup(tuple(finding for check in checks for finding in check))


def _build() -> Iterator[Finding]:
    build, driver = runtime.installed_build(), nvml_thread.driver()
    if build is None:
        yield Finding("warning", f"PyTorch is not installed for {sys.executable}.")
    elif build.hip:
        yield Finding("ok", f"PyTorch {build.version} is a ROCm build; NVML does not apply.")
    elif not build.cuda:
        yield Finding(
            "error" if driver else "warning",
            f"PyTorch {build.version} is a CPU build: install a CUDA build to use a GPU.",
        )
    elif driver:
        needed, (major, minor) = build.cuda.partition(".")[0], driver.cuda
        facts = (
            f"PyTorch {build.version} is built for CUDA {build.cuda}, "
            f"and driver {driver.version} runs up to CUDA {major}.{minor}."
        )
        if needed.isdigit() and int(needed) > major:
            yield Finding(
                "error",
                f"{facts} The driver is too old: update it, or install a CUDA {major} build.",
            )
        else:
            yield Finding("ok", facts)


def _nvml(reading: Reading) -> Iterator[Finding]:
    if reading.problem:
        yield Finding("error", f"The cards cannot be read: {reading.problem}.")
        return
    notes = (note for device in own_account.devices(reading) for note in device.notes)
    limits = [Finding("warning", f"{note}.") for note in dict.fromkeys(notes)]
    yield from limits or [Finding("ok", f"NVML shows {counted(len(reading.cards), 'card')}.")]


def _mask(reading: Reading) -> Iterator[Finding]:
    text = os.environ.get(MASK)
    setting = f"{MASK} is not set" if text is None else f"{MASK} is {text!r}"
    if not reading.cards or "MIG-" in (text or ""):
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


def _allocator() -> Iterator[Finding]:
    if allocator.caching_is_off():
        yield Finding(
            "warning", "PYTORCH_NO_CUDA_MEMORY_CACHING is set: PyTorch is slow, and counts nothing."
        )
    names = [n for n in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF") if os.environ.get(n)]
    if not names:
        yield Finding("ok", "The allocator has its default settings.")
    for name in names:
        text = os.environ[name]
        problems = list(_allocator_problems(name, text))
        yield from problems or [Finding("ok", f"{name} is {text!r}.")]


def _allocator_problems(name: str, text: str) -> Iterator[Finding]:
    for option in filter(None, re.split(r",(?![^\[]*\])", text.replace(" ", ""))):
        key, _, value = option.partition(":")
        if key.startswith("pinned_"):
            continue
        if key not in _ALLOCATOR_OPTIONS:
            yield Finding("error", f"{name} has the unknown option {key!r}; write option:value.")
        elif not re.fullmatch(_ALLOCATOR_OPTIONS[key], value):
            yield Finding("error", f"{name} gives {key} the invalid value {value!r}.")
        elif value == "cudaMallocAsync":
            yield Finding("warning", f"{name} chooses cudaMallocAsync, so `why` cannot work.")
        elif option == "expandable_segments:True" and _has_fixed_segments():
            yield Finding("warning", f"{name} was set too late, or does not work on this system.")


def _has_fixed_segments() -> bool:
    segments = [] if memory_map.why_no_map() else memory_map.read().segments
    return bool(segments) and all(segment.page is None for segment in segments)


def _use(reading: Reading, wording: Wording) -> Iterator[Finding]:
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
