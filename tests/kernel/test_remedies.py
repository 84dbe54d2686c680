"""Ordinary notebooks get the right answer, and run once `fix` has carried out the remedy."""

import pytest
from support.leaks import load
from support.machine import Machine
from support.remedies import CASES, LIBRARY_SETTINGS, follow, misses, play

pytestmark = [pytest.mark.cuda, pytest.mark.simulated, pytest.mark.long]

LIBRARIES = ("transformers", "peft", "lightning", "torchmetrics", "diffusers", "optuna")
USUAL_CARD = "3072"


def cases(found):
    """Those without libraries first, since a larger heap makes every search slower."""
    plain, others = [], []
    for case in found:
        code = "".join(case["cells"])
        if "fastai" in code:
            marks = [pytest.mark.libraries, pytest.mark.slow]
            others.append(pytest.param(case, id=case["name"], marks=marks))
        elif any(name in code for name in LIBRARIES):
            others.append(pytest.param(case, id=case["name"], marks=pytest.mark.libraries))
        elif case.get("slow"):
            plain.append(pytest.param(case, id=case["name"], marks=pytest.mark.slow))
        else:
            plain.append(pytest.param(case, id=case["name"]))
    return plain + others


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    machine = Machine(
        tmp_path_factory.mktemp("remedies"), SIMGPU_MIB=USUAL_CARD, **LIBRARY_SETTINGS
    )
    yield machine, []
    machine.close()


@pytest.fixture
def notebook(case, shared, machine):
    """Libraries are slow to import, so a kernel serves for as long as it comes clean."""
    cards, settings = case.get("cards", USUAL_CARD), case.get("settings", {})
    if case.get("changes_the_process") or cards != USUAL_CARD or settings:
        return machine.kernel(SIMGPU_MIB=cards, **LIBRARY_SETTINGS, **settings)
    usual, kept = shared
    if not (kept and kept[0].reset()):
        usual.close()
        kept[:] = [usual.kernel()]
    return kept[0]


def assert_words(case, shown):
    assert [word for word in case.get("says", []) if word not in shown] == [], shown
    assert [word for word in case.get("never", []) if word in shown] == [], shown


def assert_played(kernel, case):
    played = play(kernel, case)
    assert misses(case, played) == [], played.shown
    if case.get("fixed") or played.after:  # Cells that `fix` lists must run, expected or not.
        assert played.runs, (played.shown, played.after and played.after.error)
        assert kernel.value(f"bool({case.get('check', True)})")


@pytest.mark.parametrize("case", cases(CASES))
@pytest.mark.since_torch(2, 10)
def test_fix_gets_the_cell_running(notebook, case):
    assert_played(notebook, case)


@pytest.mark.slow
@pytest.mark.libraries
@pytest.mark.parametrize("case", load("tutorials.toml"), ids=lambda case: case["name"])
def test_fix_breaks_no_tutorial(machine, case):
    assert_played(machine.kernel(SIMGPU_MIB=USUAL_CARD, **LIBRARY_SETTINGS), case)


@pytest.mark.parametrize("case", cases(load("diagnoses.toml")))
@pytest.mark.since_torch(2, 10)
def test_the_answer_is_right(notebook, case):
    counts = []
    for cell in case["cells"]:
        if cell == "FIX":
            answer = notebook.json("why")
            entries = [*answer["holders"], *answer["unexplained_parts"], *answer["unreleasable"]]
            cell = max(entries, key=lambda each: each["bytes"])["fix"]
        output = notebook.run(cell, check=False)
        counts.append(output.count)
    says = [word.format(*counts) for word in case.get("says", [])]
    assert_words(case | {"says": says}, output.text)
    if "check" in case:
        assert notebook.value(case["check"]) is True, output.text
    if case.get("mended"):
        assert follow(notebook)[1].status == "ok"
