"""Recognise what PyTorch and its libraries are doing from the functions on a stack."""

from types import FrameType

from ..interpreter import frames

_LOADERS = (
    "_apply",
    "load",
    "load_file",
    "load_state_dict",
    "from_pretrained",
    "resume",
    "restore",
)


def loads_weights(frame: FrameType) -> bool:
    """Whether a library loads or moves a model's weights in this frame."""
    return frame.f_code.co_name in _LOADERS and not frames.is_users(frame)


def runs_model(frame: FrameType) -> bool:
    """Whether a library runs a model in this frame."""
    return frame.f_code.co_name in ("_call_impl", "generate") and not frames.is_users(frame)
