"""Seeded random notebooks: the account sums, deltas match the allocator, and promises come true."""

import random

import pytest
from support.machine import MIB

pytestmark = pytest.mark.heap

NAMES = "abcde"
CELLS = (
    "{a} = rows({n})",
    "{a} = [rows({n}), {b}]",
    "{a} = dict(first={b}, second={c})",
    "{a} = ({b}, rows({n})[:1])",
    "{a} = (rows({n}) * w).sum()",
    "{a} = (rows({n}) * w).tanh()[0]",
    "{a} = some({b}) * 2",
    "{a} = some({b})[..., None]",
    "{a} = nn.LayerNorm(1024 * 256 * {n}, device='cuda')",
    "{a} = (lambda kept: lambda: kept)({b})",
    "{a} = [rows({n})]; {a}.append({a})",
    "{a} = Box(); {a}.item = {b}; {a}.own = rows({n})",
    "{a} = {b}",
    "{a} = None",
    "quiet({a})",
    "fail({a}, rows({n}))",
)
SET_UP = """
w = torch.ones(1024, device="cuda", requires_grad=True)
a = b = c = d = e = None
class Box: ...
def some(x): return x if isinstance(x, torch.Tensor) else w
def quiet(x): box = Box(); box.shown = x; return box
def fail(*held): raise ValueError
gc.disable()  # or a collection could come between a promise and its test
"""


@pytest.mark.long
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.since_torch(2, 10)
def test_random_notebook(kernel, seed):
    rng = random.Random(seed)
    kernel.run(SET_UP)
    for step in range(40):
        names = dict(zip("abc", rng.sample(NAMES, 3), strict=True))
        before = kernel.allocated()
        kernel.run(rng.choice(CELLS).format(n=rng.randrange(2, 24), **names), check=False)
        after = kernel.allocated()
        assert sum(d["allocated_delta"] for d in kernel.last_cell()["devices"]) == after - before
        if step % 5 != 4:
            continue
        card = kernel.json()["devices"][0]
        if card["overhead"] is not None:  # A real machine may not say which process is ours.
            assert 0 <= card["unattributed"] <= card["total"] / 100
        assert card["allocated"] + card["cached"] == kernel.value("torch.cuda.memory_reserved()")
        answer = kernel.json("why")
        assert sum(h["bytes"] for h in answer["holders"]) == card["allocated"] == kernel.allocated()
        holder = rng.choice([h for h in answer["holders"] if h["path"] != "w"] or [None])
        if holder:
            assert holder["frees"] is not None, holder
            kernel.run(holder["fix"])
            freed = card["allocated"] - kernel.allocated()
            assert freed == pytest.approx(holder["frees"], abs=2 * MIB), holder
            kernel.run(f"for name in {NAMES + 'w'!r}: globals().setdefault(name, None)")
            kernel.run(
                "if w is None or not w.is_cuda: w = torch.ones(1024).cuda().requires_grad_()"
            )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_our_own_memory_stays_flat_over_ten_thousand_cells(kernel):
    ours = """sum(each.size for each in tracemalloc.take_snapshot().filter_traces(
        [tracemalloc.Filter(True, "*/jupyter_gpumem/*")]).statistics("filename"))"""
    kernel.run("import tracemalloc; tracemalloc.start()\n%gpumem quiet")
    sizes = []
    for _ in range(4):
        for i in range(2500):
            kernel.run(f"x = mib({1 + i % 50})  # {len(sizes)} {i}")
        sizes.append(kernel.value(ours))
    kernel.run("tracemalloc.stop()")
    assert sizes[-1] < sizes[0] * 1.1 < 5 * MIB
