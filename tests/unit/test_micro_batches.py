"""Gradient accumulation, on the CPU."""

import collections
import dataclasses
import types

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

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
        ([torch.ones(3, 2), torch.ones(4, 2)], 2, r"\[3, 4\]"),
        ((torch.ones(4), numpy.ones(3)), 2, r"\[3, 4\]"),
        ([torch.ones(3, 8, 8)] * 2, 1, "could have 2 or 3 samples"),
        ([("a", "b", "c"), ("x", "y", "z")], 1, "could have 2 or 3 samples"),
        ([(torch.ones(5),) * 4] * 2, 1, "could have"),
        ([torch.ones(3, 8, 8)] * 6, 2, "could have 3 or 6 samples"),
        (([torch.ones(4, 5)] * 4, torch.ones(4)), 2, r"batch\[0\] has 4 items of 4"),
        ((torch.ones(2), [("a", "b"), ("c", "d")]), 1, "either could be the samples"),
        ((torch.ones(4), types.SimpleNamespace(labels=torch.ones(4))), 2, "cannot split"),
    ],
)
def test_micro_batches_rejects(batch, size, problem):
    with pytest.raises(ValueError, match=problem):
        micro_batches(batch, size)


def second_part(batch, size=2):
    return list(micro_batches(batch, size))[1][0]


def test_arrays_and_what_a_dataloader_gives():
    samples = [(torch.full([3], n), f"name {n}", [f"{n}a", f"{n}b", f"{n}c"]) for n in range(4)]
    x, names, captions, labels = second_part([*default_collate(samples), numpy.arange(4)])
    assert x[:, 0].tolist() == labels.tolist() == [2, 3] and names == ("name 2", "name 3")
    assert captions == [("2a", "3a"), ("2b", "3b"), ("2c", "3c")]


@given(count=st.integers(2, 6), fields=st.integers(2, 5))
def test_a_dataloaders_few_like_fields_are_fields_at_any_batch_size(count, fields):
    part = second_part([torch.arange(count)[:, None]] * fields, 1)
    assert [each.tolist() for each in part] == [[[1]]] * fields


def test_lists_of_samples_are_split_between_samples():
    images = [torch.full([3, 8, 8], n) for n in range(4)]
    boxes = [{"boxes": torch.ones(n + 1, 4), "id": n} for n in range(4)]
    some, their = second_part((images, boxes))
    assert [each[0, 0, 0] for each in some] == [each["id"] for each in their] == [2, 3]
    assert [len(each) for each in second_part([torch.ones(n) for n in range(1, 5)])] == [3, 4]
    assert [
        each["id"] for each in second_part([{"x": torch.ones(5), "id": n} for n in range(4)])
    ] == [2, 3]
    assert second_part([{"x": torch.ones(5), "id": n} for n in range(3)])[0]["id"] == 2
    assert (
        second_part({"x": torch.ones(4), "box": [[n] * 4 for n in range(4)]})["box"][0] == [2] * 4
    )
    assert second_part((["a", "b", "c"], [0, 1, 2])) == (["c"], [2])


def test_each_kind_of_container_stays_that_kind():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: torch.Tensor

    x = torch.arange(4)
    whole = collections.UserDict(a=Batch(x), b=collections.namedtuple("Pair", "x y")(x, x))
    part = second_part(whole)
    assert type(part) is collections.UserDict and len(whole["a"].x) == 4
    assert part["a"].x.tolist() == part["b"].y.tolist() == [2, 3]
