"""The stacks that the recorder keeps, and the phase of training that each is from."""

import enum
from typing import Any, NamedTuple

from ..interpreter import libraries

RawStack = list[dict[str, Any]]  # as in a snapshot: the innermost frame first

# The outermost frame of a Python thread. Autograd's own threads have none, or start in a hook.
_THREAD_STARTS = ("_run_module_as_main", "<module>", "_bootstrap")
_RUNS_THE_MODEL = ("_call_impl", "training_step", "closure")
_MAKES_WEIGHTS = ("_apply", "from_pretrained", "load_state_dict", "reset_parameters", "replicate")


class Frame(NamedTuple):
    """One call."""

    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]  # the innermost first


class Phase(enum.Enum):
    """What PyTorch was doing."""

    LOADING = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    OPTIMIZER = enum.auto()
    OTHER = enum.auto()


class StackReader:
    """For one snapshot, in which equal frames are one object."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], tuple[Stack, Phase]] = {}

    def read(self, raw: RawStack) -> tuple[Stack, Phase]:
        key = tuple(map(id, raw))
        if key not in self._known:
            found = (Frame(each["filename"], each["line"], each["name"]) for each in raw)
            stack = tuple(frame for frame in found if _is_python(frame.file))
            self._known[key] = stack, _phase_of(stack)
        return self._known[key]


def _is_python(file: str) -> bool:
    """The user's own history may have C++ frames too."""
    return not file.endswith((".c", ".cpp", ".cc", ".h", ".cu", ".S")) and file not in ("", "??")


def _phase_of(stack: Stack) -> Phase:
    """The innermost sign counts: a closure runs the model inside the optimizer's step."""
    if is_on_autograds_thread(stack):
        return Phase.BACKWARD
    for frame in stack:
        if starts_a_backward_pass(frame):
            return Phase.BACKWARD
        if _is_in(frame, "torch/optim/"):
            return Phase.OPTIMIZER
        if _makes_weights(frame):
            return Phase.LOADING
        if frame.function in _RUNS_THE_MODEL or _is_in(frame, "torch/_dynamo/eval_frame.py"):
            return Phase.FORWARD
    return Phase.FORWARD if _is_in(stack[0], "torch/nn/functional.py") else Phase.OTHER


def is_on_autograds_thread(stack: Stack) -> bool:
    return not stack or stack[-1].function not in _THREAD_STARTS


def starts_a_backward_pass(frame: Frame) -> bool:
    return _is_in(frame, "torch/autograd/__init__.py")


def makes_optimizer_state(stack: Stack) -> bool | None:
    """None if the stack does not tell. PyTorch's own optimizers but SGD have one place for it."""
    if any(frame.function in ("_init_group", "__init__", "load_state_dict") for frame in stack[:6]):
        return True
    is_pytorchs = _is_in(stack[0], "torch/optim/") and not _is_in(stack[0], "/sgd.py")
    return False if is_pytorchs else None


def _makes_weights(frame: Frame) -> bool:
    if frame.function == "__init__":
        return _is_in(frame, "torch/nn/modules/")
    return frame.function in _MAKES_WEIGHTS and libraries.is_library_file(frame.file)


def _is_in(frame: Frame, path: str) -> bool:
    return path in frame.file.replace("\\", "/")
