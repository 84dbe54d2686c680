"""A trial must have as many gradients on the GPU as real training has."""

import contextlib
from collections.abc import Iterator

import torch


class StandIns:
    """In gradient accumulation, each part finds the last one's gradients on the card. A trial may
    drop its own at any point, so blocks of their sizes stand in for them."""

    def __init__(self, leaves: list[torch.Tensor]) -> None:
        self._leaves = leaves
        self.trained: dict[int, torch.Tensor] = {}  # the parameters that a trial has reached
        self._blocks: dict[int, torch.Tensor] = {}

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Each stays until the new gradient is there, which would have been added to it."""
        candidates = [each for each in self._leaves if each.is_cuda and each.requires_grad]
        hooks = [each.register_post_accumulate_grad_hook(self._arrived) for each in candidates]
        try:
            for parameter in self.trained.values():
                parameter.grad = None
            self._blocks = {key: torch.empty_like(each) for key, each in self.trained.items()}
            yield
        finally:
            self._blocks = {}
            for hook in hooks:
                hook.remove()

    def _arrived(self, parameter: torch.Tensor) -> None:
        self.trained[id(parameter)] = parameter
        self._blocks.pop(id(parameter), None)
