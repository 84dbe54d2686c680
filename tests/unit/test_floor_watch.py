"""The detector of growth, on made-up samples."""

import random

import pytest
from support.machine import GIB, MIB

from jupyter_gpumem.warnings.floors import Floor, FloorWatch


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
