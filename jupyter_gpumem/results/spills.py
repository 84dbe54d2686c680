"""What it took to run code that needs more than the GPU has."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Spilled:
    """The result of `%%gpuspill`. If the code used several GPUs, it is about the fullest."""

    need: int  # The code had this many bytes in tensors at its peak.
    room: int  # The GPU had room for this many.
    moved: int  # These bytes went between the GPU and CPU RAM, counting each way.
    spilled: int  # These bytes are still in CPU RAM.
    seconds: float  # The moves took this long.
    batch_size: int | None  # A batch of this size should need no spilling.
    device: int | None
    _has_finished: bool = True
    _is_the_whole_script: bool = False  # No code of the user's runs after it.
