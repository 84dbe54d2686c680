"""Prove on this very GPU that a tensor survives the move out, a use there, and the move back."""

import functools

import torch

from ..errors import GpumemError, first_line
from ..pytorch import tensors
from . import ram
from .gpu import move

_LENGTH = 4096


@functools.cache
def require_working_moves(index: int) -> None:
    """Only a success is remembered. Call this inside `gpu.moving_on`."""
    try:
        with tensors.undisturbed():
            problem = _problem(torch.device("cuda", index))
    except torch.OutOfMemoryError:
        problem = "it is too full even for a test of a few kilobytes. Free a little memory first"
    except ram.OutOfRamError:
        problem = "its driver gives no CPU RAM that the GPU can address"
    except RuntimeError as error:
        problem = f"a test on CPU RAM failed with {first_line(error)!r}"
    if problem:
        raise GpumemError(f"Cannot spill from this GPU: {problem}.")


def _problem(device: torch.device) -> str | None:
    """The twin stays on the GPU and gets the same operations."""
    values = torch.arange(_LENGTH, dtype=torch.int32, device="cpu")
    traveller = values.to(device)
    twin = values.to(device)
    storage = traveller.untyped_storage()
    pool = ram.new_pool()
    with ram.allocating_from(pool):
        move(storage)
    if not ram.holds(storage):
        return "PyTorch did not move a test tensor to CPU RAM"
    # A kernel that is given a wrong address would end the CUDA context, so this comes before any.
    if not ram.has_one_address(storage):
        return "it sees CPU RAM at other addresses than the CPU does"
    if not torch.equal(traveller.cpu(), values):
        return "a test tensor changed on its way to CPU RAM"
    traveller.mul_(3)
    twin.mul_(3)
    if not torch.equal(traveller.cpu(), twin.cpu()):
        return "an operation gave another result in CPU RAM than on the GPU"
    move(storage)
    if ram.holds(storage) or not torch.equal(traveller.cpu(), twin.cpu()):
        return "a test tensor changed on its way back from CPU RAM"
    return None
