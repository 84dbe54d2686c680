"""Any other report of a full GPU. Such words mean it only within one line, and as whole words."""

import re
from itertools import islice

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
_REACH = 200  # characters each way
_MOST_MATCHES = 100_000


def is_reported_in(log: str) -> bool:
    for match in islice(_FULL.finditer(log), _MOST_MATCHES):
        before = log[max(0, match.start() - _REACH) : match.start()].rpartition("\n")[2]
        line = before + log[match.start() : match.end() + _REACH].partition("\n")[0]
        if _A_GPU.search(line) and not _SOMETHING_ELSE.search(line):
            return True
    return False
