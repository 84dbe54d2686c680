"""The state that is in no variable: the random number generators, and PyTorch's counters."""

import random
import sys
from typing import Any

from ..pytorch import allocator, runtime


def read() -> dict[str, Any]:
    """As plain data, which any version can read."""
    state: dict[str, Any] = {"random": random.getstate()}
    if generator := sys.modules.get("numpy.random"):
        found = generator.get_state(legacy=False)
        if found["bit_generator"] == "MT19937":
            found["state"]["key"] = found["state"]["key"].tolist()
            state["numpy"] = found
    if torch := runtime.loaded():
        state["torch"] = torch.get_rng_state().tolist()
        state["next_hook"] = torch.utils.hooks.RemovableHandle.next_id
        state["cuda_seed"] = torch.initial_seed()  # CUDA's generators have it until they start
    if torch := runtime.started():
        generators = torch.cuda.default_generators[: len(allocator.devices())]
        state["cuda"] = [each.get_state().tolist() for each in generators]
        state["card"] = torch.cuda.current_device()
    return state


def apply(state: dict[str, Any]) -> None:
    """To the libraries that are imported. It does not start CUDA."""
    random.setstate(state["random"])
    if "numpy" in state and "numpy" in sys.modules:
        sys.modules["numpy"].random.set_state(state["numpy"])
    if "torch" not in state or not (torch := runtime.loaded()):
        return
    # A new hook would otherwise take the key of a restored one, and so its place.
    handles = torch.utils.hooks.RemovableHandle
    handles.next_id = max(handles.next_id, state["next_hook"])
    torch.set_rng_state(_as_tensor(state["torch"]))
    if "cuda" not in state:
        torch.cuda.manual_seed_all(state["cuda_seed"])
        return
    for card, each in enumerate(state["cuda"][: torch.cuda.device_count()]):
        torch.cuda.set_rng_state(_as_tensor(each), card)
    if state["card"] < len(allocator.devices()) and allocator.has_context(state["card"]):
        torch.cuda.set_device(state["card"])


def _as_tensor(state: list[int]) -> Any:
    return runtime.loaded().tensor(state, dtype=runtime.loaded().uint8, device="cpu")
