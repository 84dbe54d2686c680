"""A released sidebar and server find in this kernel all that they found in their own."""

import json

import pytest
from support.machine import eventually
from support.released import RECORDS


def shape(value):
    """Every key, with the path to it and the type of its value."""
    if isinstance(value, dict):
        return {(key, *rest) for key, part in value.items() for rest in shape(part)}
    if isinstance(value, list) and value:
        return shape(value[0])
    return {(type(value).__name__,)}


@pytest.mark.cuda
@pytest.mark.simulated
@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.stem)
def test_requests_and_the_state_file(machine, path):
    kernel = machine.kernel()
    kernel.run("x = mib(100); torch.cuda.empty_cache()")
    for request, keys in json.loads(path.read_text())["panel_requests"].items():
        answer = kernel.value(f"__import__('jupyter_gpumem')._panel({request!r})._repr_json_()")
        assert set(keys) <= answer.keys()
    (state,) = eventually(lambda: list(machine.folder.glob("*.gpumem")))
    recorded = shape(json.loads(path.with_suffix(".gpumem").read_text()))
    eventually(lambda: recorded <= shape(json.loads(state.read_text())))
