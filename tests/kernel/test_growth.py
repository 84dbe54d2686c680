"""The growth warning: on the detector with made-up samples, and in real loops."""

import random

import pytest
from support.card import REAL
from support.machine import GIB, MIB

from jupyter_gpumem.tracking.growth import Floor, FloorWatch

LEAKING_LOOP = """
w = torch.ones(1024, device="cuda", requires_grad=True)
history = {"loss": []}
for step in range(2000):
    history["loss"].append((rows(max(1, scaled(4))) * w).sum())
    torch.cuda.empty_cache()
    time.sleep(0.02)
    if os.path.exists("stop") or step == 600: break
"""


def first_threat(level_at, seconds, room=8 * GIB, after=0):
    watch = FloorWatch()
    for tick in range(seconds * 20):
        at = tick / 20
        level = int(level_at(at))
        trend = watch.add(Floor(at, level, tick * 10, tick * 9, tick * GIB))
        if trend and at > after and trend.is_threat(room - level):
            return at, trend
    return None


@pytest.mark.parametrize(("step_seconds", "rate"), [(0.01, 500), (0.3, 50), (4, 20)])
def test_a_rise_under_a_sawtooth_is_found_with_its_rate(step_seconds, rate):
    def level(at):
        return (
            at // step_seconds * step_seconds * rate * MIB
            + at % step_seconds / step_seconds * 300 * MIB
        )

    at, trend = first_threat(level, 200, after=1.1 * step_seconds)  # the first step is one call
    assert trend.rate == pytest.approx(rate * MIB, rel=0.3)
    assert level(at) < 3 * GIB


def test_a_slow_rise_waits_until_it_has_taken_a_quarter():
    at, _ = first_threat(lambda at: at * 2 * MIB, 3000)
    assert 1000 < at < 2000


@pytest.mark.parametrize("leap_at", [0.3, 0.5, 1.0, 2.0])
def test_a_leap_does_not_make_a_slight_slope_a_threat(leap_at):
    def level(at):
        return (at * 9 + 60 * (at > leap_at)) * MIB

    assert first_threat(level, 6, room=2500 * MIB) is None


@pytest.mark.parametrize("seed", range(10))
def test_noise_and_steps_are_no_growth(seed):
    rng = random.Random(seed)
    assert (
        first_threat(lambda at: rng.uniform(0, 3 * GIB) + GIB * (at > 3) + GIB * (at > 9), 600)
        is None
    )


def growth_in(output):
    return [text for text in output.shown if "growing" in text]


@pytest.mark.cuda
def test_it_warns_while_the_cell_runs_and_names_the_holder_at_its_end(machine):
    kernel = machine.kernel()
    request = kernel.send(LEAKING_LOOP)
    during = kernel.collect(request, until=growth_in)
    (warning,) = growth_in(during)
    assert during.status == "" and ("iB/s" if REAL else "MiB/s") in warning and "full in" in warning
    assert "empty_cache() cannot help" in warning
    (machine.folder / "stop").touch()
    rest = kernel.collect(request)
    assert rest.text.count("history['loss']") == 1 and not growth_in(rest)
    (recorded,) = (each for each in kernel.last_cell()["warnings"] if each["kind"] == "growth")
    assert "history['loss']" in recorded["message"]


@pytest.mark.parametrize(
    "loop",
    [
        "kept = []\nfor _ in range(400): kept.append(mib(scaled(8))); time.sleep(0.01)",
        "kv = mib(1)\nfor i in range(1, 200): del kv; kv = mib(scaled(i * 10)); time.sleep(0.02)",
        "class Slow(nn.Module):\n    def forward(self): time.sleep(0.02); return mib(scaled(99)).numel(), mib(scaled(12))\n"
        "model = Slow(); kept = [model() for _ in range(200)]",
    ],
    ids=["appended", "regrown", "always-in-a-model"],
)
def test_other_shapes_of_growth(kernel, loop):
    assert len(growth_in(kernel.run(loop))) == 1


def test_a_cell_that_adds_at_every_run(kernel):
    kernel.run("results = []")
    outputs = [kernel.run("results.append(mib(100))") for _ in range(4)]
    assert [len(growth_in(each)) for each in outputs] == [0, 0, 1, 0]
    assert "results: 3 tensors" in outputs[2].text


def test_a_cell_that_replaces_or_is_cleaned_up_after_is_healthy(kernel):
    for _ in range(4):
        assert not growth_in(kernel.run("x = mib(100)"))
        assert not growth_in(kernel.run("y = mib(100)"))
        kernel.run("del y")
