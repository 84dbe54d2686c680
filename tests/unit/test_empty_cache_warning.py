"""The warning about `empty_cache()`, from made-up evidence."""

from dataclasses import replace

from support.machine import GIB

from jupyter_gpumem.display import text
from jupyter_gpumem.pytorch.cache_calls import CacheCalls
from jupyter_gpumem.pytorch.memory_map import Cache
from jupyter_gpumem.results.accounts import DeviceAccount
from jupyter_gpumem.results.fixes import Command, Fix
from jupyter_gpumem.results.holders import Holder, Holders, Unreleasable
from jupyter_gpumem.session.views import document_for
from jupyter_gpumem.session.wording import MAGICS
from jupyter_gpumem.warnings.empty_cache import Evidence, still_held

MODEL = Holder("model", 0, 2 * GIB, parts={"parameters": 2 * GIB})
OUTPUT = Holder(
    "Out[3]", 0, GIB, hidden=True, parts={"parameters": GIB}, _fix=Fix((Command("clean"),))
)
CARD = DeviceAccount(0, 0, "GPU-0", "card", 8 * GIB, 3 * GIB, GIB, 0, 0, 0, 0, 4 * GIB)


def shown(result):
    return text.render(document_for(result, MAGICS))


def test_every_size_from_an_unfinished_search_says_at_least():
    warning = still_held(
        Evidence(CacheCalls(1, 0, 4 * GIB, 4 * GIB), [CARD], Cache()),
        Holders((replace(MODEL, _at_least=True),), complete=False),
        MAGICS,
    )
    assert "at least 2.00 GiB  model" in shown(warning) and "%gpumem why" in warning.notes[-1]


def test_empty_cache_leads_with_the_unwanted_and_notes_fragmentation():
    fix = Fix((Command("compact", ("pair",)),))
    gaps = Unreleasable("fragmentation", 0, GIB, ("pair[0]",), "gaps", "", "", fix)
    evidence = Evidence(CacheCalls(1, 0, 4 * GIB, 4 * GIB), [CARD], Cache(unreleasable=GIB))
    warning = still_held(evidence, Holders((MODEL, OUTPUT), unreleasable=(gaps,)), MAGICS)
    assert warning.holders == (OUTPUT, MODEL) and "`%gpumem compact pair`" in warning.notes[0]


def test_an_empty_cache_that_freed_much_is_warned_of_only_for_hidden_references():
    evidence = Evidence(CacheCalls(1, 2 * GIB, 6 * GIB, 4 * GIB), [CARD], Cache())
    assert still_held(evidence, Holders((MODEL,)), MAGICS) is None
    assert still_held(evidence, Holders((MODEL, OUTPUT)), MAGICS).holders == (OUTPUT,)
