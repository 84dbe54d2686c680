"""Read the numbers in other programs' errors, and in the tables that people paste instead.

Each reader takes the squeezed text before a match, and the text from the match on. It returns None
if the numbers are not there. In its sentences, `messages.fill_in` replaces each `$name`.
"""

import math
from typing import NamedTuple

from ..units import GIB, MIB, counted, listed, size
from .facts import SIZE, Facts, in_bytes
from .log_text import any_of

MAKE_ROOM_FOR_ANOTHER_LIBRARY = (
    "Run $processes to see what else is on the GPU. "
    "If this process uses PyTorch too, $clean releases its cache."
)

_NUMBER = r"\d{1,6}(?:\.\d{1,6})?"

# Free memory on device (6.0/24.0 GiB) on startup is less than desired GPU memory utilization (0.85,
_VLLM_STARTUP = any_of(
    rf"\( (?P<free>{_NUMBER}) / (?P<total>{_NUMBER}) gib \) on startup .{{0,60}}?"
    rf"\( (?P<utilization>{_NUMBER}),"
)
_VLLM_MOST_TOKENS = any_of(
    r"stored in kv cache \((\d{1,9})\)", r"estimated maximum model length is (\d{1,9})"
)
# allocating 2048.00 MiB on device 1: cudaMalloc failed: out of memory
_LLAMA_REQUEST = any_of(rf"allocating {SIZE} on device (\d{{1,3}})")
_LLAMA_BUFFER = any_of("(?P<kv_cache> kv_?cache)", "(?P<compute> compute|gallocr)")
_TRITON_SHARED_MEMORY = any_of(
    r"required: (?P<required>\d{1,12}), hardware limit: (?P<limit>\d{1,12})"
)
_ONNX_REQUEST = any_of(r"(?:buffer of size|requested bytes of|size=) (\d{1,15})")

_SMI_HEADER = any_of(r"nvidia-smi \d{3}\.")
# |   20480MiB /  23028MiB |
SMI_GPU_ROW = any_of(r"\| (\d{1,7}) mib / (\d{1,7}) mib \|")
# |    1   N/A  N/A    41002    C   /opt/env/bin/python3.11    12288MiB |
# Squeezing has put a bar between any two numbers that had only spaces between them.
_SMI_PROCESS_ROW = any_of(
    r"(?P<gpu>\d{1,2})"
    r"(?: n/a n/a | (?:\|\d{1,3}){0,2} \| )"  # These are the MIG ids, which old drivers omit.
    r"(?P<pid>\d{1,8})"
    r"(?: c\+g | m\+c | c | g )"  # This is the type of process.
    r"[^|]{1,100}? \|?"  # This is its name.
    r"(?P<mib>\d{1,6}) mib \|"
)
_SMI_PROCESS_WITHOUT_SIZE = any_of(r"\d (?: c\+g | c | g ) [^|]{1,100} n/a \|")
_LARGEST_DRIVER_RESERVE = 512 * MIB

# | Allocated memory      |   6144 MiB |   7000 MiB | ...
_SUMMARY_ROWS = {
    "allocated": any_of(rf"allocated memory \| {SIZE}"),
    "reserved": any_of(rf"reserved memory \| {SIZE}"),
    "fragmented": any_of(rf"non-releasable memory \| {SIZE}"),
}
_SUMMARY_ERROR_COUNT = any_of(r"ooms: (\d{1,9})")


class Details(NamedTuple):
    """What one message adds to its family. An empty meaning or advice leaves the family's own."""

    facts: Facts
    meaning: str = ""
    advice: tuple[str, ...] = ()


def vllm_startup(_: str, message: str) -> Details | None:
    match = _VLLM_STARTUP.search(message)
    if match is None:
        return None
    free = float(match["free"]) * GIB
    total = float(match["total"]) * GIB
    if free >= total:
        return None
    most_utilization = math.floor(100 * free / total) / 100
    return Details(
        {"free": round(free), "total": round(total)},
        f"vLLM asks for {match['utilization']} of the GPU, but other processes are using "
        f"{size(total - free)} of its {size(total)}.",
        (
            "Run $processes to see them. Often they are this notebook and an earlier engine, "
            "which $release ends together.",
            f"Or set `gpu_memory_utilization` under {most_utilization}.",
        ),
    )


def vllm_kv_cache(_: str, message: str) -> Details | None:
    match = _VLLM_MOST_TOKENS.search(message)
    if match is None:
        return None
    tokens = match[1] or match[2]
    return Details(
        {},
        f"After loading the weights, vLLM has room for only {tokens} tokens in its KV cache.",
        (f"Set `max_model_len` to {tokens} or less, or raise `gpu_memory_utilization`.",),
    )


def llama_cpp(before: str, message: str) -> Details | None:
    request = _LLAMA_REQUEST.search(before[-200:] + message[:200])
    if request is None:
        return None
    number, unit, device = request.groups()
    requested = in_bytes(number, unit)
    if not requested:
        return None

    buffer = _LLAMA_BUFFER.search(message, 0, 300)
    if buffer is None:
        purpose = "for the weights"
        remedy = "Lower `n_gpu_layers`, or use a smaller quantisation."
    elif buffer["compute"]:
        purpose = "for its compute buffer"
        remedy = "Lower `n_batch` and `n_ubatch`, or `n_ctx`."
    else:
        purpose = "for its KV cache"
        remedy = "Lower `n_ctx` (0 means the model's longest context), or else `n_gpu_layers`."
    return Details(
        {"requested": requested, "device": int(device)},
        f"llama.cpp could not allocate {size(requested)} on GPU {device} {purpose}.",
        (remedy, MAKE_ROOM_FOR_ANOTHER_LIBRARY),
    )


def triton(_: str, message: str) -> Details | None:
    match = _TRITON_SHARED_MEMORY.search(message, 0, 200)
    if match is None or "sharedmemory" not in message[:60]:
        return None
    return Details(
        {},
        f"A Triton kernel needs {size(int(match['required']))} of on-chip shared memory, but this "
        f"GPU has only {size(int(match['limit']))}. That is neither GPU memory nor CPU RAM, so "
        "freeing memory will not help.",
    )


def onnx(_: str, message: str) -> Details | None:
    match = _ONNX_REQUEST.search(message, 0, 300)
    if match is None:
        return None
    return Details({"requested": int(match[1])})


class _GpuRow(NamedTuple):
    number: int
    used: int
    total: int


def nvidia_smi(before: str, message: str) -> Details:
    """Describe the fullest GPU of the table that this row is in."""
    table = _SMI_HEADER.split(before)[-1] + _SMI_HEADER.split(message, maxsplit=1)[0]
    gpus = []
    for number, (used_mib, total_mib) in enumerate(SMI_GPU_ROW.findall(table)):
        gpus.append(_GpuRow(number, int(used_mib) * MIB, int(total_mib) * MIB))
    fullest = max(gpus, key=lambda gpu: gpu.used / max(1, gpu.total))

    _, process_heading, process_rows = table.partition("processes:")
    size_by_pid = {}
    for row in _SMI_PROCESS_ROW.finditer(process_rows):
        if len(gpus) == 1 or int(row["gpu"]) == fullest.number:
            size_by_pid[row["pid"]] = int(row["mib"]) * MIB
    unlisted = fullest.used - sum(size_by_pid.values())

    name = "The GPU" if len(gpus) == 1 else f"GPU {fullest.number}, the fullest,"
    meaning = [f"{name} has {size(fullest.used)} of its {size(fullest.total)} in use."]
    advice = []
    if size_by_pid:
        largest_first = sorted(size_by_pid, key=lambda pid: -size_by_pid[pid])
        users = [f"pid {pid} ({size(size_by_pid[pid])})" for pid in largest_first]
        meaning.append(f"It is used by {listed(users)}.")
        advice.append("Run $processes to see which notebook each pid is.")
        advice.append("In your own notebook, $why shows what holds the memory.")
    if _SMI_PROCESS_WITHOUT_SIZE.search(process_rows):
        meaning.append("The processes are listed without their sizes, as they are on Windows.")
    elif process_heading and unlisted > _LARGEST_DRIVER_RESERVE:
        meaning.append(f"Of the memory in use, {size(unlisted)} belongs to no listed process.")
        advice.append(
            "Unlisted memory belongs to another container, or to the children of a process that "
            "was killed. $processes finds such children, and $kill ends them."
        )
    if not advice:
        if fullest.used > _LARGEST_DRIVER_RESERVE:
            advice.append("Run $processes to see who is using it.")
        else:
            advice.append("It is nearly empty, so there is nothing to free.")

    free = max(0, fullest.total - fullest.used)
    facts = {"total": fullest.total, "free": free, "device": fullest.number}
    return Details(facts, " ".join(meaning), tuple(advice))


def memory_summary(_: str, message: str) -> Details | None:
    """Describe the table that `torch.cuda.memory_summary()` prints."""
    sizes = {}
    for name, pattern in _SUMMARY_ROWS.items():
        row = pattern.search(message)
        if row:
            sizes[name] = in_bytes(*row.groups()) or 0
    if "allocated" not in sizes or "reserved" not in sizes:
        return None
    allocated = sizes["allocated"]
    reserved = sizes["reserved"]
    fragmented = sizes.get("fragmented", 0)
    releasable = max(0, reserved - allocated - fragmented)

    meaning = [f"Tensors use {size(allocated)} of the {size(reserved)} that PyTorch has reserved."]
    if fragmented >= MIB:
        meaning.append(f"Of the rest, {size(fragmented)} is fragmented.")
    error_count = _SUMMARY_ERROR_COUNT.search(message)
    if error_count and int(error_count[1]):
        errors = counted(int(error_count[1]), "out-of-memory error")
        meaning.append(f"The process has had {errors}.")

    if releasable > reserved / 50:
        advice = [f"`empty_cache()` would give back {size(releasable)}."]
    else:
        advice = ["`empty_cache()` would give back almost nothing."]
    if allocated >= reserved / 2:
        advice.append("Run $why to see what holds the tensors.")
    if fragmented >= max(reserved / 10, GIB / 8):
        advice.append("Set `$allocator=expandable_segments:True` to prevent fragmentation.")
    return Details({"allocated": allocated, "reserved": reserved}, " ".join(meaning), tuple(advice))
