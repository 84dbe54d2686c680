"""Every leak case: the right name, bytes and cell, and a fix that keeps its promise."""

import pytest
from support.leaks import CASES, play
from support.machine import MIB

pytestmark = pytest.mark.heap

ONLY_ADVICE = {"background-thread", "builtins", "atexit-callback", "ipython-callback"}
UNPROVABLE = {"checkpointed-graph"}  # PyTorch does not show a saved tensor's pack hook


def as_parameter(case):
    marks = [pytest.mark.since_torch(2, 10)] if case.get("graph") else []
    return pytest.param(case, id=case["name"], marks=marks)


@pytest.mark.parametrize("case", [as_parameter(case) for case in CASES])
def test_leak(kernel, case):
    origin = play(kernel, case)
    held = pytest.approx(case["held"] * MIB, rel=0.02)
    answer, text = kernel.why()
    assert sum(h["bytes"] for h in answer["holders"]) + answer["unexplained"] == kernel.allocated()
    assert [word for word in case["holder"] if word not in text] == [], text
    if case.get("fix") == "":
        (part,) = answer["unexplained_parts"]
        assert (part["bytes"], part["origin"], part["fix"]) == (
            held,
            origin,
            "%gpumem release --keep",
        )
        return

    top = answer["holders"][0]
    workspaces = sum(p["bytes"] for p in answer["unexplained_parts"] if p["reason"] == "cublas")
    assert (top["bytes"], top["origin"], top["hidden"]) == (held, origin, case.get("hidden", False))
    if not top["hidden"]:
        variables = kernel.value("get_ipython().run_line_magic('who_ls', '')")
        assert kernel.json("clean")["allocated_freed"] - workspaces < MIB
        assert kernel.value("get_ipython().run_line_magic('who_ls', '')") == variables
        top = kernel.json("why")["holders"][0]
    before = kernel.allocated()
    if case["name"] in ONLY_ADVICE:
        assert (top["fix"], top["frees"]) == (None, None) and "%gpumem release" in top["advice"]
        kernel.run(case["fix"])
    else:
        kernel.run(top["fix"])
        assert top["frees"] == (
            None if case["name"] in UNPROVABLE else before - kernel.allocated()
        ), text
        assert (top["fix"] == "%gpumem clean") == top["hidden"]
    assert before - kernel.allocated() - workspaces * top["hidden"] == held
