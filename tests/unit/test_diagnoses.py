"""The live diagnoses, from made-up evidence."""

import re
from dataclasses import replace

import pytest
from support.machine import GIB, MIB

from jupyter_gpumem.diagnosis.errors.failure_context import FailureContext
from jupyter_gpumem.diagnosis.errors.out_of_memory import OutOfMemory
from jupyter_gpumem.diagnosis.warnings.empty_cache import Evidence, still_held
from jupyter_gpumem.pytorch.cache_calls import CacheCalls
from jupyter_gpumem.pytorch.memory_map import Cache
from jupyter_gpumem.render import document_for, text
from jupyter_gpumem.render.wording import MAGICS, PYTHON
from jupyter_gpumem.results.accounts import DeviceAccount
from jupyter_gpumem.results.diagnoses import Explanation
from jupyter_gpumem.results.fixes import Command, Fix
from jupyter_gpumem.results.holders import Holder, Holders
from jupyter_gpumem.tracking.span import Failure

FACTS = {"total": 8 * GIB, "requested": GIB, "reserved": 7 * GIB, "free": 0}
MODEL = Holder("model", 0, 2 * GIB, parts={"parameters": 2 * GIB})
OUTPUT = Holder(
    "Out[3]", 0, GIB, hidden=True, parts={"parameters": GIB}, _fix=Fix((Command("clean"),))
)
TRACEBACK = Holder("x", 0, 4 * GIB, hidden=True, parts={"graph": 3 * GIB}, _in_traceback=True)
CARD = DeviceAccount(0, 0, "GPU-0", "card", 8 * GIB, 3 * GIB, GIB, 0, 0, 0, 0, 4 * GIB)


def explained(wording=MAGICS, complete=True, **context):
    case = OutOfMemory(
        Explanation("cuda_oom", FACTS, "tensors", summary="Full."),
        FailureContext(**context),
        Failure(0, sizes={1: 2 * GIB, 2: GIB, 3: 4 * GIB}, earlier={1, 2}),
        Holders((TRACEBACK, MODEL, OUTPUT), complete=complete),
        Holders((MODEL, OUTPUT)),
    )
    return case.explanation(wording)


def shown(result):
    return text.render(document_for(result, MAGICS))


def test_a_model_that_only_the_history_holds_is_a_leftover():
    found = explained(in_model=True)
    assert {part: n // GIB for part, n in found.split.items() if n} == {
        "parameters": 2,
        "leftovers": 1,
        "activations": 4,
    }
    assert found.traceback_holds == 4 * GIB


@pytest.mark.parametrize(
    ("context", "first", "never"),
    [
        ({"in_model": True}, "half the batch", "no_grad"),
        ({"in_model": True, "eval_with_graph": True}, "no_grad", "checkpoint"),
        ({"in_backward": True, "half_precision": True}, "checkpoint", "autocast"),
        ({"loading": True}, "no batch size will help", "half the batch"),
    ],
)
def test_the_advice_follows_the_step_that_failed(context, first, never):
    advice = explained(**context).advice
    assert first in advice[0] and never not in " ".join(advice)


def test_a_script_gets_python_and_no_magics():
    advice = " ".join(explained(PYTHON).advice)
    assert "`jupyter_gpumem.clean()` drops Out[3]" in advice and "%" not in advice


def test_every_size_from_an_unfinished_search_says_at_least():
    lines = shown(replace(explained(complete=False), facts={})).splitlines()[1:]
    sizes = re.findall(r"(at least )?[\d.]+ [MG]iB", " ".join(lines))
    assert len(sizes) > 4 and all(sizes) and "at least" not in shown(explained())
    warning = still_held(
        Evidence(CacheCalls(1, 0, 4 * GIB, 4 * GIB), [CARD], Cache()),
        Holders((replace(MODEL, _at_least=True),), complete=False),
        MAGICS,
    )
    assert "at least 2.00 GiB  model" in shown(warning) and "%gpumem why" in warning.notes[-1]


def test_empty_cache_leads_with_the_unwanted_and_notes_fragmentation():
    straggler = Holder("pair[0]", 0, MIB, pins=GIB, _compactable="pair")
    evidence = Evidence(CacheCalls(1, 0, 4 * GIB, 4 * GIB), [CARD], Cache(unreleasable=GIB))
    warning = still_held(evidence, Holders((MODEL, OUTPUT, straggler)), MAGICS)
    assert warning.holders == (OUTPUT, MODEL) and "`%gpumem compact pair`" in warning.notes[0]


def test_an_empty_cache_that_freed_much_is_warned_of_only_for_hidden_references():
    evidence = Evidence(CacheCalls(1, 2 * GIB, 6 * GIB, 4 * GIB), [CARD], Cache())
    assert still_held(evidence, Holders((MODEL,)), MAGICS) is None
    assert still_held(evidence, Holders((MODEL, OUTPUT)), MAGICS).holders == (OUTPUT,)
