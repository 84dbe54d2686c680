"""The notebooks of `moving.toml`."""

import pytest
from support.leaks import load

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("case", load("moving.toml"), ids=lambda case: case["name"])
def test_case(machine, case):
    kernel = machine.kernel()
    for cell in case["cells"]:
        text = kernel.run(cell).text
    assert [words for words in case.get("says", []) if words not in text] == [], text
    assert kernel.value(f"bool({case['check']})")


@pytest.mark.simulated
def test_the_simulator_would_tell_of_half_a_4_bit_layer(machine):
    code = """
import torch, bitsandbytes as bnb
layer, x = bnb.nn.Linear4bit(1024, 1024, compress_statistics=False).cuda(), torch.ones(9, 1024).cuda()
layer(x); torch.cuda.synchronize(); print("whole", flush=True)
scales = layer.weight.quant_state.absmax; scales.data = scales.cpu()
layer(x); torch.cuda.synchronize()
"""
    result = machine.run("python", "-c", code)
    assert result.stdout == "whole\n" and "illegal memory access" in result.stderr
