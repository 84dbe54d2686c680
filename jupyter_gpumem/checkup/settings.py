"""Whether the allocator's settings are valid, and are the ones in force."""

import os
import re
from collections.abc import Iterator

from ..machine.torch_build import installed_build
from ..pytorch import allocator, allocator_settings, memory_map
from ..results.diagnoses import Finding

_OPTIONS = {
    "backend": "native|cudaMallocAsync",
    "expandable_segments": "True|False",
    "max_split_size_mb": r"\d+",
    "max_non_split_rounding_mb": r"\d+",
    "garbage_collection_threshold": r"0?\.\d+",
    "roundup_power2_divisions": r"\d+|\[.*\]",
    "release_lock_on_cudamalloc": "True|False",
    "release_lock_on_hipmalloc": "True|False",
    "per_process_memory_fraction": r"[\d.]+",
    "large_segment_size_mb": r"\d+",
    "graph_capture_record_stream_reuse": "True|False",
    "throw_on_cudamalloc_oom": "True|False",
}
_AT_LEAST_A_LARGE_SEGMENT = ("max_split_size_mb", "max_non_split_rounding_mb")
_LARGE_SEGMENT_MIB = "20"


def check() -> Iterator[Finding]:
    if allocator.caching_is_off():
        yield Finding(
            "warning", "PYTORCH_NO_CUDA_MEMORY_CACHING is set: PyTorch is slow, and counts nothing."
        )
    names, build = allocator_settings.variables_set(), installed_build()
    if build and build.is_before((2, 10)) and allocator_settings.GENERAL in names:
        names.remove(allocator_settings.GENERAL)
        yield Finding(
            "warning",
            f"PyTorch {build.version} does not read {allocator_settings.GENERAL}: "
            f"use {allocator_settings.CUDA}.",
        )
    name = names[0] if names else None
    text, in_force = os.environ[name] if name else "", allocator_settings.in_force()
    for other in names[1:]:
        if os.environ[other] != text:
            yield Finding("warning", f"{other} is ignored: {name} is set, and replaces all of it.")
    if in_force is not None and in_force != text:
        yield _differs(name, text, in_force)
    elif name and text:
        yield from list(_problems(name, text)) or [Finding("ok", f"{name} is {text!r}.")]
    else:
        yield Finding("ok", "The allocator has its default settings.")


def _differs(name: str | None, text: str, in_force: str) -> Finding:
    running = f"The allocator runs with {repr(in_force) if in_force else 'its default settings'}"
    if name is None:
        return Finding("ok", f"{running}.")
    return Finding(
        "warning",
        f"{running}, although {name} is {text!r}: that was set too late, or a call has replaced "
        "it. Set it before `import torch`.",
    )


def _problems(name: str, text: str) -> Iterator[Finding]:
    options = filter(None, re.split(r",(?![^\[]*\])", text.replace(" ", "")))
    values = dict(option.partition(":")[::2] for option in options)
    least = values.get("large_segment_size_mb", _LARGE_SEGMENT_MIB)
    for key, value in values.items():
        if key.startswith("pinned_"):
            continue
        if key not in _OPTIONS:
            yield Finding("error", f"{name} has the unknown option {key!r}; write option:value.")
        elif not re.fullmatch(_OPTIONS[key], value):
            yield Finding("error", f"{name} gives {key} the invalid value {value!r}.")
        elif key in _AT_LEAST_A_LARGE_SEGMENT and least.isdecimal() and int(value) < int(least):
            yield Finding(
                "error", f"{name} gives {key} the invalid value {value!r}, under {least}."
            )
        elif value == "cudaMallocAsync":
            yield Finding("warning", f"{name} chooses cudaMallocAsync, so `why` cannot work.")
        elif (key, value) == ("expandable_segments", "True") and _has_fixed_segments():
            yield Finding("warning", f"{name} was set too late, or does not work on this system.")


def _has_fixed_segments() -> bool:
    segments = [] if memory_map.why_no_map() else memory_map.read().segments
    return bool(segments) and all(segment.page is None for segment in segments)
