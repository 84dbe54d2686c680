"""The gradients of a trial: none may outlast it, and it must have as many as real training."""

import contextlib
from collections.abc import Iterator

import torch

from ..interpreter import collector, interrupts


def parameters(leaves: list[torch.Tensor]) -> list[torch.Tensor]:
    """These leaves, and every plain parameter in the process."""
    found = collector.instances(torch.nn.Parameter)
    plain = [each for each in found if type(each) is torch.nn.Parameter and each.is_leaf]
    return list({id(each): each for each in (*leaves, *plain)}.values())


@contextlib.contextmanager
def set_aside(leaves: list[torch.Tensor]) -> Iterator[None]:
    """So that the trials add nothing to gradients that the user already has, and leave none."""
    earlier = [(each, each.grad) for each in parameters(leaves) if each.grad is not None]
    for parameter, _ in earlier:
        parameter.grad = None
    try:
        yield
    finally:
        with interrupts.deferred():
            for parameter in parameters(leaves):
                parameter.grad = None
            for parameter, gradient in earlier:
                parameter.grad = gradient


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
        everything = parameters(self._leaves)
        candidates = [each for each in everything if each.is_cuda and each.requires_grad]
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
