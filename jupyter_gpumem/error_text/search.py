"""Find the known errors in a log, and the best message for each."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ..errors import GpumemError
from . import facts, log_text, oom_cause
from .facts import Facts
from .families import ANY_FULL_GPU, ANY_FULL_MEMORY, FAMILIES, WEAK_EVIDENCE, Family
from .log_text import any_of

PYTORCH_OOM = ("cuda_oom", "hip_oom", "xpu_oom")
_FAMILIES_THAT_STATE_A_REQUEST = ("mps_oom", "cupy_oom", "jax_oom", "host_oom", "gpu_oom")
_OOM_OF_ANOTHER_MAKE = any_of("(?:hip|xpu) out of memory", "mps backend out of memory")

# These are counted in squeezed characters.
_CONTEXT_BEFORE = 6000
_NEAR = 250
_LONGEST_TABLE = 10_000

# These keep the time linear for a log that repeats an error without end.
_MOST_MESSAGES_PER_PIECE = 2000
_MOST_GENERAL_MATCHES = 100_000

# The remaining patterns search the log as it is. Their words are so common that they count only as
# whole words within one line.
_FULL_MEMORY = re.compile(
    "|".join(
        (
            r"out[ _]?of[ _]?(?:\w{1,8} )?(?:memory|vram)",  # "out of device memory"
            r"\boom\b",
            r"(?:memory|vram) (?:is |was )?(?:full|exhausted)",
            r"(?:not enough|insufficient) (?:\w{1,12} ){0,2}(?:memory|vram)",
            # "cannot allocate memory", "failed to allocate 1.2GB"
            r"(?:failed|unable|not) (?:to )?allocate (?:\w{1,12} ){0,2}"
            r"(?:memory|buffer|[\d.]{1,16} ?\w{0,2}b)",
            r"(?:malloc|memory allocation) (?:fail|error)",
        )
    ),
    re.IGNORECASE,
)
_GPU_AS_A_WORD = re.compile(
    r"""
    (?<![\w/\\-])                 # The word is not the end of a name or a path.
    (?: gpus? | cuda\w{0,12} | vram | nvidia | cudnn | cublas | tensorrt | vulkan | opencl
      | directml | rocm | hip(?:malloc)? | xpu | (?:video|device)[ ]memory )
    (?: \d | \b(?![-/\\]\w|\() )  # Nor does it start one, as in gpu-node03, or call a function.
    """,
    re.IGNORECASE | re.VERBOSE,
)
_GPU_IN_A_NAME = re.compile(r"cuda|gpu|vram", re.IGNORECASE)
_OTHER_MEMORY_OR_CODE = re.compile(r"\b(?:cpu|host|java|except|raise|if)\b", re.IGNORECASE)
_EXCEPTION_LINE = re.compile(
    r"""
      ^\W{0,3} [\w.:]{0,80} (?:Error|Exception)\b [:)]  # (NCudaLib::TOutOfMemoryError) ...
    | ^(?:fatal[ ])?error:
    """,
    re.IGNORECASE | re.VERBOSE,
)
_JAVA = re.compile(r"\bjava", re.IGNORECASE)
_LINE_BREAK = re.compile("[\r\n]")
_LONGEST_HALF_LINE = 200


class Sighting(NamedTuple):
    """One error message in a log, and the text before it. Both are squeezed."""

    facts: Facts
    message: str
    before: str


def errors_in(log: str) -> dict[Family, Sighting]:
    """Find one message for each family in the log. The likeliest cause of the others is first."""
    best: dict[Family, Sighting] = {}
    has_text = False
    for piece in log_text.squeezed(log):
        if piece:
            has_text = True
        for family in FAMILIES:
            for sighting in _sightings(family, piece):
                # A later message wins a tie, since the code may have caught the earlier ones.
                if family not in best or _completeness(sighting) >= _completeness(best[family]):
                    best[family] = sighting
    if not has_text:
        raise GpumemError("There is no text to explain.")
    if best.keys() <= set(WEAK_EVIDENCE):
        best.update(_general_report(log))
    return {family: best[family] for family in FAMILIES if family in best}


def _completeness(sighting: Sighting) -> int:
    return len(sighting.facts.keys() & oom_cause.NEEDED_FACTS)


def _sightings(family: Family, text: str) -> Iterator[Sighting]:
    end_of_last_message = 0
    for match in islice(family.pattern.finditer(text), _MOST_MESSAGES_PER_PIECE):
        start = match.start()
        if start < end_of_last_message:  # PyTorch's message matches in several places.
            continue
        if family.near and not family.near.search(text, max(0, start - _NEAR), match.end() + _NEAR):
            continue
        before = text[max(0, start - _CONTEXT_BEFORE) : start]
        if family.read_details:
            yield Sighting({}, text[start : start + _LONGEST_TABLE], before)
            continue
        if family.name == "cuda_oom" and _is_from_another_make(match[0], before):
            continue
        message = facts.message_at(text, start)
        if family.name in PYTORCH_OOM:
            end_of_last_message = start + len(message)
            yield Sighting(facts.of_pytorch_oom(message), message, before)
        elif family.name in _FAMILIES_THAT_STATE_A_REQUEST:
            yield Sighting(facts.of_request(message), message, before)
        else:
            yield Sighting({}, message, before)
            return  # Without numbers to read, one message is as good as another.


def _is_from_another_make(matched: str, before: str) -> bool:
    """The messages of ROCm, XPU and MPS differ from CUDA's only in their first words."""
    return not matched.startswith("cuda") and bool(_OOM_OF_ANOTHER_MAKE.search(before[-200:]))


def _general_report(log: str) -> dict[Family, Sighting]:
    """Find the first line about a full GPU, or else the first exception about any full memory."""
    about_any_memory = None
    for match in islice(_FULL_MEMORY.finditer(log), _MOST_GENERAL_MATCHES):
        line = _line_around(match)
        is_an_exception = bool(_EXCEPTION_LINE.search(line.strip())) and not _JAVA.search(line)
        if _is_about_a_gpu(line, is_an_exception):
            return {ANY_FULL_GPU: _sighting_of(line)}
        if is_an_exception and about_any_memory is None:
            about_any_memory = line
    if about_any_memory is None:
        return {}
    return {ANY_FULL_MEMORY: _sighting_of(about_any_memory)}


def _line_around(match: re.Match[str]) -> str:
    before = match.string[max(0, match.start() - _LONGEST_HALF_LINE) : match.start()]
    after = match.string[match.start() : match.end() + _LONGEST_HALF_LINE]
    return _LINE_BREAK.split(before)[-1] + _LINE_BREAK.split(after)[0]


def _is_about_a_gpu(line: str, is_an_exception: bool) -> bool:
    # In an exception, even the name of a class or a source file is evidence enough.
    names_a_gpu = _GPU_AS_A_WORD.search(line) or (is_an_exception and _GPU_IN_A_NAME.search(line))
    return bool(names_a_gpu) and not _OTHER_MEMORY_OR_CODE.search(line)


def _sighting_of(line: str) -> Sighting:
    message = "".join(log_text.squeezed(line))
    return Sighting(facts.of_any_report(message), message="", before="")
