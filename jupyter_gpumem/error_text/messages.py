"""What to say about PyTorch's out-of-memory message, and the words for each make of GPU."""

import re

from ..results.fixes import Wording
from ..units import listed, size
from . import oom_cause
from .facts import Facts
from .log_text import any_of
from .oom_cause import Cause

NO_ERROR_IN_THE_NOTEBOOK = "No output of this notebook has a GPU or memory error."

_WHILE_LOADING = "It failed while moving the weights to the GPU, so no batch size will help."
_FOR_A_MODEL_THAT_DOES_NOT_FIT: tuple[str, ...] = (
    "Load the model in half precision (call `model.half()` before you move it) or quantised, or "
    "spread it over several GPUs.",
    "In a notebook, an earlier copy of the model may still be on the GPU. Run $why to check.",
)
_ADVICE: dict[Cause | None, tuple[str, ...]] = {
    None: ("Paste the whole message, or run the cell again with the extension loaded.",),
    "request_exceeds_card": (
        "Freeing memory will not help. Check the shapes on the failing line for an unintended "
        "broadcast, or for a length that gets squared, as in attention.",
        "If the shapes are right, do that step in chunks.",
    ),
    "limit": (
        "Remove the limit with `$module.set_per_process_memory_fraction(1.0)`. "
        "If a library set it, change that library's setting.",
    ),
    "fragmentation": (
        "Set `$allocator=expandable_segments:True` before $runtime starts. Where that is not "
        "supported, as on Windows, try `max_split_size_mb:128`.",
        "Pad the batches to a few fixed sizes, or run the largest batch first.",
    ),
    "tensors": (
        "Use a smaller batch, with gradient accumulation. Find its size with $fit_batch.",
        "For inference, use `torch.no_grad()`. For training, use autocast or checkpointing.",
        "If the code ran for a while before it failed, memory may be leaking. Check with $why.",
    ),
    "card_had_room": (
        "On Windows, check the page file and the free CPU RAM.",
        "In a container, check the GPU quota.",
        "Otherwise, another process may have filled the GPU for a moment.",
    ),
}

# These replace each `$name` in a sentence. Any other `$name` is one of our commands.
_NVIDIA_WORDS = {
    "allocator": "PYTORCH_CUDA_ALLOC_CONF",
    "visible": "CUDA_VISIBLE_DEVICES",
    "blocking": "CUDA_LAUNCH_BLOCKING=1",
    "module": "torch.cuda",
    "runtime": "CUDA",
    "fit_batch": "`jupyter_gpumem.fit_batch`",
}
# Our `processes` and `pick` need NVML, which the other makes do not have.
_AMD_WORDS = _NVIDIA_WORDS | {
    "allocator": "PYTORCH_HIP_ALLOC_CONF",
    "visible": "HIP_VISIBLE_DEVICES",
    "blocking": "AMD_SERIALIZE_KERNEL=3",
    "runtime": "ROCm",
    "processes": "`rocm-smi --showpids`",
    "pick": "`HIP_VISIBLE_DEVICES`",
}
_INTEL_WORDS = _NVIDIA_WORDS | {
    "allocator": "PYTORCH_ALLOC_CONF",
    "visible": "ZE_AFFINITY_MASK",
    "module": "torch.xpu",
    "runtime": "the XPU",
    "processes": "`xpu-smi ps`",
    "pick": "`ZE_AFFINITY_MASK`",
    "why": "`torch.xpu.memory_allocated()`",
    "fit_batch": "a few tries, halving it each time",
}
_IS_AMD = any_of("hip (?:out of memory|error|gpus)", "pytorch_hip_alloc", "hipmalloc")
_IS_INTEL = any_of("xpu out of memory", "ur_result_error", "level_zero")
_PLACEHOLDER = re.compile(r"\$(\w+)")


def words_for_the_make(squeezed_error: str) -> dict[str, str]:
    """Choose the settings and tools for the make of GPU that the error came from."""
    if _IS_INTEL.search(squeezed_error):
        return _INTEL_WORDS
    if _IS_AMD.search(squeezed_error):
        return _AMD_WORDS
    return _NVIDIA_WORDS


def fill_in(sentence: str, words: dict[str, str], wording: Wording) -> str:
    """Replace each `$name` with the make's own word, or with our command of that name."""

    def replacement(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        if name in words:
            return words[name]
        if name == "keep":
            return wording.mention("release", "--keep")
        return wording.mention(name)

    return _PLACEHOLDER.sub(replacement, sentence)


def oom_summary(cause: Cause | None, facts: Facts) -> str:
    if cause is None:
        return _summary_without_a_cause(facts)
    requested = size(facts["requested"])
    total = size(facts.get("total"))
    free = size(facts.get("free"))
    if cause == "request_exceeds_card":
        return (
            f"Out of GPU memory: a single request of {requested} is larger than the whole GPU "
            f"({total})."
        )
    if cause == "limit":
        return (
            f"Out of GPU memory: this process is limited to {size(facts['allowed'])}. It held "
            f"{size(oom_cause.held_by_pytorch(facts))} and requested {requested} more."
        )
    if cause == "card_had_room":
        return f"The request for {requested} failed, although the GPU had {free} free."
    if cause == "outside_pytorch":
        return (
            f"Out of GPU memory: {size(oom_cause.held_outside_pytorch(facts))} is held outside "
            f"PyTorch. That left no room for a request of {requested}."
        )
    if cause == "fragmentation":
        unused = size(facts["reserved"] - facts["allocated"])
        return (
            f"Out of GPU memory: PyTorch's cache is fragmented. It has {unused} unused, but no "
            f"single piece fits a request of {requested}."
        )
    if facts["allocated"] > facts["requested"]:
        return (
            f"Out of GPU memory: your tensors fill {size(facts['allocated'])} of the GPU's "
            f"{total}. That left no room for a request of {requested}."
        )
    return f"Out of GPU memory: a request of {requested} is too large for the {free} that is free."


def _summary_without_a_cause(facts: Facts) -> str:
    headline = "Out of GPU memory."
    if "requested" in facts:
        headline = f"Out of GPU memory: a request of {size(facts['requested'])} failed."
    missing = oom_cause.missing_from(facts)
    return (
        f"{headline} The cause is unknown, because the message lacks these figures: "
        f"{listed(missing, len(missing))}."
    )


def oom_advice(
    cause: Cause | None, facts: Facts, other_processes: dict[int, int], while_loading: bool
) -> tuple[str, ...]:
    """Give the remedies that the message alone justifies."""
    if cause == "outside_pytorch":
        advice = _advice_on_memory_outside(facts, other_processes)
    elif while_loading and cause in ("tensors", "request_exceeds_card"):
        advice = _FOR_A_MODEL_THAT_DOES_NOT_FIT
    else:
        advice = _ADVICE[cause]
    if while_loading:
        return (_WHILE_LOADING, *advice)
    return advice


def _advice_on_memory_outside(facts: Facts, other_processes: dict[int, int]) -> tuple[str, ...]:
    advice = []
    if other_processes:
        largest_first = sorted(other_processes, key=lambda pid: -other_processes[pid])
        processes = [f"{pid} ({size(other_processes[pid])})" for pid in largest_first]
        sentence = f"These processes were using the GPU: {listed(processes)}."
        if "process" not in facts:
            # In a container, PyTorch does not recognise its own pid in the list.
            sentence += " One of them may be the process that failed."
        advice.append(sentence)
    in_this_process = facts.get("process", 0) - facts["reserved"]
    if in_this_process > oom_cause.LARGEST_CONTEXT:
        advice.append(
            f"The process that failed holds {size(in_this_process)} of that memory itself. "
            "Check whether it also uses TensorFlow, JAX or CuPy."
        )
    if in_this_process < 0.8 * oom_cause.held_outside_pytorch(facts):
        advice.append(
            "Run $processes to see who is using the GPU, or choose another GPU with $pick."
        )
    return tuple(advice)
