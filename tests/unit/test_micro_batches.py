"""Gradient accumulation, on the CPU."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from jupyter_gpumem import micro_batches


@given(length=st.integers(1, 12), size=st.integers(1, 14), padded=st.booleans())
def test_accumulated_gradients_equal_the_whole_batchs(length, size, padded):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 4).double()
    x, y = torch.randn(length, 3).double(), torch.randint(4, [length])
    if padded:
        y[1::3] = y[2::4] = -100
    (expected,) = torch.autograd.grad(cross_entropy(model(x), y), model.weight)
    options = {"targets": y, "ignore_index": -100} if padded else {}
    batch = {"x": x, "y": y, "names": list(range(length)), "scale": 2}
    for part, weight in micro_batches(batch, size, **options):
        assert len(part["names"]) == len(part["x"]) <= size and part["scale"] == 2
        (cross_entropy(model(part["x"]), part["y"]) * weight).backward()
    torch.testing.assert_close(model.weight.grad, expected)


@pytest.mark.parametrize(
    ("batch", "size", "problem"),
    [
        (torch.ones(3), 0, "at least 1"),
        ((torch.ones(3), torch.ones(4)), 2, r"\[3, 4\]"),
        ([1, 2], 1, "none"),
    ],
)
def test_micro_batches_rejects(batch, size, problem):
    with pytest.raises(ValueError, match=problem):
        micro_batches(batch, size)
