"""Check that the allocator's settings are valid, and that they are the ones in force."""

import os
import re
from collections.abc import Iterator

from ..machine.torch_build import installed_build
from ..pytorch import allocator, allocator_settings, memory_map
from ..results.diagnoses import Finding
from . import messages

# Each option's value must match its pattern.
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
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")


def check() -> Iterator[Finding]:
    if allocator.caching_is_off():
        yield Finding("warning", messages.CACHING_IS_OFF)

    variables = allocator_settings.variables_set()
    build = installed_build()
    if build and build.is_before((2, 10)) and allocator_settings.GENERAL in variables:
        variables.remove(allocator_settings.GENERAL)
        yield Finding("warning", messages.variable_is_too_new(build))

    in_force = allocator_settings.in_force()
    if not variables:
        yield Finding("ok", messages.allocator_runs_with(in_force))
        return
    variable, *overridden = variables
    setting = os.environ[variable]
    for other in overridden:
        if os.environ[other] != setting:
            yield Finding("warning", messages.variable_is_overridden(other, variable))
    if in_force is not None and in_force != setting:
        yield Finding("warning", messages.setting_is_not_in_force(variable, setting, in_force))
    elif setting:
        problems = list(_check_options(variable, setting))
        yield from problems or [Finding("ok", f"{variable} is {setting!r}.")]
    else:
        yield Finding("ok", messages.allocator_runs_with(setting))


def _check_options(variable: str, setting: str) -> Iterator[Finding]:
    options = _parse(setting)
    large_segment = options.get("large_segment_size_mb", _LARGE_SEGMENT_MIB)
    for option, value in options.items():
        if option.startswith("pinned_"):
            continue
        if option not in _OPTIONS:
            yield Finding("error", messages.unknown_option(variable, option))
        elif not re.fullmatch(_OPTIONS[option], value):
            yield Finding("error", messages.invalid_value(variable, option, value))
        elif option in _AT_LEAST_A_LARGE_SEGMENT:
            if large_segment.isdecimal() and int(value) < int(large_segment):
                message = messages.value_is_too_small(variable, option, value, large_segment)
                yield Finding("error", message)
        elif value == "cudaMallocAsync":
            yield Finding("warning", messages.async_backend(variable))
        elif option == "expandable_segments" and value == "True" and _has_only_fixed_segments():
            yield Finding("warning", messages.segments_do_not_expand(variable))


def _parse(setting: str) -> dict[str, str]:
    options = {}
    for entry in _COMMA_OUTSIDE_BRACKETS.split(setting.replace(" ", "")):
        if entry:
            option, _, value = entry.partition(":")
            options[option] = value
    return options


def _has_only_fixed_segments() -> bool:
    if memory_map.why_no_map():
        return False
    segments = memory_map.read().segments
    return bool(segments) and all(segment.page is None for segment in segments)
