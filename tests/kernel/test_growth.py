"""The growth warning, in real loops."""

import re

import pytest
from support import snapshots

LEAKING_LOOP = """
w = torch.ones(1024, device="cuda", requires_grad=True)
history = {"loss": []}
for step in range(2000):
    history["loss"].append((rows(max(1, scaled(4))) * w).sum())
    torch.cuda.empty_cache()
    time.sleep(0.02)
    if os.path.exists("stop") or step == 600: break
"""


def growth_in(output):
    return [text for text in output.shown if "growing" in text]


@pytest.mark.cuda
@pytest.mark.since_torch(2, 10)
def test_it_warns_while_the_cell_runs_and_names_the_holder_at_its_end(machine):
    kernel = machine.kernel()
    request = kernel.send(LEAKING_LOOP)
    during = kernel.collect(request, until=growth_in)
    (warning,) = growth_in(during)
    assert during.status == "" and re.search(r"\d [MG]iB/s", warning) and "full in" in warning
    snapshots.check("warning_growth", warning, {r"[\d.]+ [KMG]iB": "SIZE"})
    (machine.folder / "stop").touch()
    rest = kernel.collect(request)
    assert rest.text.count("history['loss']") == 1 and not growth_in(rest)
    (recorded,) = (each for each in kernel.last_cell()["warnings"] if each["kind"] == "growth")
    assert "history['loss']" in recorded["message"]


@pytest.mark.parametrize(
    "loop",
    [
        "kept = []\nfor _ in range(400): kept.append(mib(scaled(8))); time.sleep(0.01)",
        "kv = mib(1)\nfor i in range(1, 200): kv = mib(scaled(i * 10)); time.sleep(0.02)",
        "class Slow(nn.Module):\n    def forward(self): time.sleep(0.02); return mib(scaled(99)).numel(), mib(scaled(12))\n"
        "model = Slow(); kept = [model() for _ in range(200)]",
    ],
    ids=["appended", "regrown", "always-in-a-model"],
)
@pytest.mark.long
def test_other_shapes_of_growth(kernel, loop):
    assert len(growth_in(kernel.run(loop))) == 1


def test_a_cell_that_adds_at_every_run(kernel):
    kernel.run("results = []")
    outputs = [kernel.run("results.append(mib(100))") for _ in range(4)]
    assert [len(growth_in(each)) for each in outputs] == [0, 0, 1, 0]
    assert "results: 3 tensors" in outputs[2].text
    snapshots.check("warning_reruns", growth_in(outputs[2])[0].splitlines()[0])


def test_a_cell_that_replaces_or_is_cleaned_up_after_is_healthy(kernel):
    for _ in range(4):
        assert not growth_in(kernel.run("x = mib(100)"))
        assert not growth_in(kernel.run("y = mib(100)"))
        kernel.run("del y")


def test_a_warning_that_is_not_shown_searches_nothing(kernel):
    kernel.run("from jupyter_gpumem.session.session import Session; results = []")
    for _ in range(3):
        kernel.run("results.append(mib(100))")
    kernel.run("Session.current.finder.find_among = None")
    kernel.run("results.append(mib(100))")
    assert [(w["kind"], w["shown"]) for w in kernel.last_cell()["warnings"]] == [("growth", False)]
