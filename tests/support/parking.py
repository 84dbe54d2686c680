"""Cells for the tests of `park`."""

import pytest

GUARDS = "__import__('jupyter_gpumem').pytorch.guards"


def needs_the_guard(kernel):
    if not kernel.value(f"{GUARDS}.are_available()"):
        pytest.skip("needs PyTorch 2.13")


def parked(kernel):
    """Asked silently, so that it wakes no idle kernel."""
    return kernel.value("__import__('jupyter_gpumem').account().devices[0].parked")
