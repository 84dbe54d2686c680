"""Copies of views, checked on the CPU, where every value is real."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jupyter_gpumem.move import rebinding
from jupyter_gpumem.pytorch import transfers
from jupyter_gpumem.pytorch.layouts import copy_groups, cut_out, layout_of, overlapping

SLICES = st.builds(slice, st.integers(0, 5), st.integers(0, 8), st.integers(1, 3))
INDICES = st.tuples(*[SLICES | st.integers(0, 5)] * 3)


def cube():
    return torch.arange(6 * 7 * 8).view(6, 7, 8)


def copy_and_rebind(views):
    window, layouts = cut_out([layout_of(view) for view in views])
    copy = transfers.new_storage(window.visible, None)
    transfers.copy(views[0].untyped_storage(), copy, bool, window)
    rebinding.rebind(views, copy, layouts)


@given(st.lists(INDICES, min_size=1, max_size=4), st.booleans())
def test_copies_keep_every_value_and_every_overlap(indices, transposed):
    base = cube().transpose(0, 2) if transposed else cube()
    views = [base[index].detach() for index in indices]
    values = [view.clone().contiguous() for view in views]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfers, "PIECE", 64)
        for group in overlapping({n: layout_of(view) for n, view in enumerate(views)}):
            copy_and_rebind([views[n] for n in group])
    base.fill_(-1)
    assert all(view.equal(value) for view, value in zip(views, values, strict=True))
    views[0].fill_(-2)
    for view, value in zip(views, values, strict=True):
        assert view.eq(-2).equal(torch.isin(value, values[0]))


def extents(views):
    return [size for _, size in copy_groups(dict(enumerate(map(layout_of, views))), 6 * 7 * 8 * 8)]


def test_no_more_is_copied_than_is_needed():
    base = cube()
    assert extents([base[:, 0], base[:, -1]]) == [6 * 8 * 8] * 2
    assert extents([base[0, 0].expand(1000, 8)]) == [8 * 8]
    assert extents(list(base[:4])) == [4 * 7 * 8 * 8]
    assert extents([base[1], base[1, 2:]]) == [7 * 8 * 8]


def test_other_dtypes_and_lazy_conjugates():
    base = torch.randn(64, dtype=torch.complex64)
    views = [base[2:9].conj(), base[3:5].conj().imag, base.view(torch.uint8)[13:40]]
    values = [view.resolve_conj().resolve_neg().clone() for view in views]
    views = [view.detach() for view in views]
    copy_and_rebind(views)
    base.zero_()
    assert all(view.equal(value) for view, value in zip(views, values, strict=True))
