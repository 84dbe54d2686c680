"""Any other report of full memory. Such words mean it only within one line, and as whole words."""

import re
from itertools import islice
from typing import NamedTuple

from .family import family

GENERAL = family(
    "gpu_oom",
    r"(?:gpu|vram)(?: is| ran)? out of memory|out_?of_?(?:device|gpu|video)_?memory"
    r"|hip error: out of memory|cl_mem_object_allocation_failure",
    "A GPU is out of memory.",
    "See who fills the card with $processes. In a notebook, $why says what holds PyTorch's part, "
    "and $clean gives its cache back.",
    "Then make the job smaller: its batch, its inputs' length or resolution, or its model.",
)

GENERAL_RAM = family(
    "host_oom",
    "(?!)",  # It has no wording of its own: `report_in` finds it.
    "A library ran out of memory. Its message names no GPU, so that is probably CPU RAM.",
    "Work on the data in parts, or raise the library's own memory limit if it has one.",
    "If it was running on a GPU, see who fills that with $processes.",
)

_FULL = re.compile(
    r"out[ _]?of[ _]?(?:\w{1,8} )?(?:memory|vram)|\boom\b"
    r"|(?:memory|vram) (?:is |was )?(?:full|exhausted)"
    r"|(?:not enough|insufficient) (?:\w{1,12} ){0,2}(?:memory|vram)"
    r"|(?:failed|unable|not) (?:to )?allocate (?:\w{1,12} ){0,2}"
    r"(?:memory|buffer|[\d.]{1,16} ?\w{0,2}b)"
    r"|(?:malloc|memory allocation) (?:fail|error)",
    re.IGNORECASE,
)
_A_GPU = re.compile(
    r"(?<![\w/\\-])(?:gpus?|cuda\w{0,12}|vram|nvidia|cudnn|cublas|tensorrt|vulkan|opencl|directml"
    r"|rocm|hip(?:malloc)?|xpu|(?:video|device) memory)(?:\d|\b(?![-/\\]\w|\())",
    re.IGNORECASE,
)
_SOMETHING_ELSE = re.compile(r"\b(?:cpu|host|java|except|raise|if)\b", re.IGNORECASE)
# A library's own exception, such as `NCudaLib::TOutOfMemoryError` or `OutOfMemoryException: ...`.
_AN_EXCEPTION = re.compile(
    r"^\W{0,3}[\w.:]{0,80}(?:Error|Exception)\b[:)]|^(?:fatal )?error:", re.I
)
_GPU_CODE = re.compile(r"cuda|gpu|vram", re.IGNORECASE)
_NOT_PYTHON = re.compile(r"\bjava", re.IGNORECASE)
_LINE_END = re.compile("[\r\n]")
_REACH = 200  # characters each way
_MOST_MATCHES = 100_000


class Report(NamedTuple):
    """A line that says that memory ran out."""

    line: str
    is_about_a_gpu: bool


def report_in(log: str) -> Report | None:
    """The first about a GPU, or else the first exception about any memory."""
    about_ram = None
    for match in islice(_FULL.finditer(log), _MOST_MATCHES):
        before = log[max(0, match.start() - _REACH) : match.start()]
        after = log[match.start() : match.end() + _REACH]
        line = _LINE_END.split(before)[-1] + _LINE_END.split(after)[0]
        is_an_exception = _AN_EXCEPTION.search(line.strip()) and not _NOT_PYTHON.search(line)
        names_a_gpu = _A_GPU.search(line) or (is_an_exception and _GPU_CODE.search(line))
        if names_a_gpu and not _SOMETHING_ELSE.search(line):
            return Report(line, is_about_a_gpu=True)
        if is_an_exception and about_ram is None:
            about_ram = Report(line, is_about_a_gpu=False)
    return about_ram
