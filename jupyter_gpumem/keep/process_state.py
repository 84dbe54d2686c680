"""The state that is in no variable: random number generators, loggers, and libraries' records."""

import contextlib
import random
import sys
from typing import Any

from ..pytorch import allocator, runtime
from . import logging_settings
from .module_places import Place

# A model's `__init__` enters its class here, and its `forward` looks there for hidden states.
_TRANSFORMERS_REGISTRY = Place("transformers.modeling_utils", "_CAN_RECORD_REGISTRY")


def read(has_dead_context: bool) -> dict[str, Any]:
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
        state["cuda_seed"] = torch.initial_seed()  # CUDA's generators have it until they start.
    if torch := runtime.started():
        current = torch.cuda.current_device()
        if current in allocator.cards_in_use():
            state["card"] = current
        generators = torch.cuda.default_generators[: len(allocator.devices())]
        if has_dead_context:  # Only a generator's seed can still be read.
            with contextlib.suppress(RuntimeError):  # In PyTorch 2.7, not even that.
                state["cuda_seed"] = generators[current].initial_seed()
        else:
            state["cuda"] = [generator.get_state().tolist() for generator in generators]
    return state


def apply(state: dict[str, Any], new_numbers: dict[int, int]) -> None:
    """To the libraries that are imported. `new_numbers` renumbers the GPUs."""
    random.setstate(state["random"])
    logging_settings.apply(state.get("logging", {}))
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
    states = {new_numbers.get(card, card): kept for card, kept in enumerate(state.get("cuda", ()))}
    for card, kept in states.items():
        if card < torch.cuda.device_count():
            torch.cuda.set_rng_state(_as_tensor(kept), card)
    if "card" in state:
        current = new_numbers.get(state["card"], state["card"])
        if 0 < current < torch.cuda.device_count():  # GPU 0 is current by default.
            torch.cuda.set_device(current)


def register_models() -> None:
    """Loading a `transformers` model skips its `__init__`, so it is registered here."""
    registry = _TRANSFORMERS_REGISTRY.value()
    if not isinstance(registry, dict):
        return
    classes = [sys.modules[_TRANSFORMERS_REGISTRY.module].PreTrainedModel]
    for cls in classes:  # The list grows during the loop.
        classes += type.__subclasses__(cls)
        if isinstance(cls._can_record_outputs, dict | None):
            dict.setdefault(registry, str(cls), cls._can_record_outputs)


def _as_tensor(state: list[int]) -> Any:
    return runtime.loaded().tensor(state, dtype=runtime.loaded().uint8, device="cpu")
