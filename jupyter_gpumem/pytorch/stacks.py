"""Read the stacks in PyTorch's memory history, and tell the phase of training from each."""

import enum
from typing import Any, NamedTuple

from ..interpreter import libraries

RawStack = list[dict[str, Any]]  # A snapshot lists the innermost frame first.

# A Python thread starts in one of these. Autograd's own threads have no frames, or start in a hook.
_THREAD_STARTS = ("_run_module_as_main", "<module>", "_bootstrap")
_RUNS_THE_MODEL = ("_call_impl", "training_step", "closure")
_MAKES_WEIGHTS = ("_apply", "from_pretrained", "load_state_dict", "reset_parameters", "replicate")
_MAKES_OPTIMIZER_STATE = ("_init_group", "__init__", "load_state_dict")
_NATIVE_SUFFIXES = (".c", ".cpp", ".cc", ".h", ".cu", ".S")


class Frame(NamedTuple):
    """One call."""

    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]  # The innermost frame is first.


class Phase(enum.Enum):
    """What PyTorch was doing."""

    LOADING = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    OPTIMIZER = enum.auto()
    OTHER = enum.auto()


class StackReader:
    """Reads the stacks of one snapshot. Equal frames are one object there, so `id` is a key."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], tuple[Stack, Phase]] = {}

    def read(self, raw: RawStack) -> tuple[Stack, Phase]:
        key = tuple(map(id, raw))
        if key not in self._known:
            stack = _python_frames(raw)
            self._known[key] = stack, _phase_of(stack)
        return self._known[key]


def _python_frames(raw: RawStack) -> Stack:
    """Leave out the C++ frames, which a history has if the user turned it on."""
    frames = []
    for entry in raw:
        file = entry["filename"]
        if file not in ("", "??") and not file.endswith(_NATIVE_SUFFIXES):
            frames.append(Frame(file, entry["line"], entry["name"]))
    return tuple(frames)


def _phase_of(stack: Stack) -> Phase:
    """Go by the innermost telling frame, since an optimizer's step may run the model."""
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
    if _is_in(stack[0], "torch/nn/functional.py"):
        return Phase.FORWARD
    return Phase.OTHER


def is_on_autograds_thread(stack: Stack) -> bool:
    return not stack or stack[-1].function not in _THREAD_STARTS


def starts_a_backward_pass(frame: Frame) -> bool:
    return _is_in(frame, "torch/autograd/__init__.py")


def makes_optimizer_state(stack: Stack) -> bool | None:
    """Whether an optimizer's allocation is for its state. None means that the stack cannot tell."""
    for frame in stack[:6]:
        if frame.function in _MAKES_OPTIMIZER_STATE:
            return True
    # PyTorch's own optimizers make their state nowhere else, except for SGD.
    if _is_in(stack[0], "torch/optim/") and not _is_in(stack[0], "/sgd.py"):
        return False
    return None


def _makes_weights(frame: Frame) -> bool:
    if frame.function == "__init__":
        return _is_in(frame, "torch/nn/modules/")
    return frame.function in _MAKES_WEIGHTS and libraries.is_library_file(frame.file)


def _is_in(frame: Frame, path: str) -> bool:
    return path in frame.file.replace("\\", "/")
