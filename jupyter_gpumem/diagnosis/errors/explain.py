"""From error text to its family, facts, cause and advice. Needs no GPU and no PyTorch."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ...errors import GpumemError
from ...results.diagnoses import Explanation
from ...results.fixes import Wording
from . import facts as reading
from . import log_text, oom_cause
from .facts import Facts
from .families import FAMILIES, Family, squeeze

PYTORCH_OOM = ("cuda_oom", "hip_oom", "xpu_oom")
_STATES_A_REQUEST = ("mps_oom", "cupy_oom", "jax_oom", "host_oom")
_NAMES_ANOTHER_DEVICE = squeeze(r"(?:hip|xpu) out of memory|mps backend out of memory")
_LOADING = squeeze(
    r"in_apply|_apply\(self|self\._apply\(|in(?:\w{1,40}\.)?(?:from_pretrained|load_state_dict)"
    r"|(?:model|net|pipe)\w{0,20}(?:\([^()]{0,80}\))?\.(?:to|cuda)\([^()]{0,60}\)[\^~]{0,200}"
    r"[\w.]{0,40}:?$"
)
_TRACEBACK = "traceback(mostrecentcalllast)"
_CONTEXT = 6000
_MOST_MESSAGES_PER_PIECE = 2000


class _Sighting(NamedTuple):
    facts: Facts
    message: str
    before: str


def explain_text(log: str, wording: Wording) -> Explanation:
    best = _best_sightings(log)
    if not best:
        return Explanation(None)
    family, *others = best
    return _explanation(family, best[family], tuple(each.name for each in others), wording)


def family_of(message: str) -> str | None:
    return next((family.name for family in _best_sightings(message)), None)


def _best_sightings(log: str) -> dict[Family, _Sighting]:
    """One for each family in the log, from the likeliest to have caused the others."""
    best: dict[Family, _Sighting] = {}
    is_empty = True
    for text in log_text.squeezed(log):
        is_empty &= not text
        for family in FAMILIES:
            for sighting in _sightings(family, text):
                # The last of the fullest: earlier ones may have been caught and retried.
                if family not in best or _fullness(sighting) >= _fullness(best[family]):
                    best[family] = sighting
    if is_empty:
        raise GpumemError("There is no text to explain.")
    return {family: best[family] for family in FAMILIES if family in best}


def _fullness(sighting: _Sighting) -> int:
    return sum(name in sighting.facts for name in oom_cause.NEEDED)


def _sightings(family: Family, text: str) -> Iterator[_Sighting]:
    resume = 0
    for match in islice(family.pattern.finditer(text), _MOST_MESSAGES_PER_PIECE):
        if match.start() < resume:
            continue
        before = text[max(0, match.start() - _CONTEXT) : match.start()]
        message = reading.message_at(text, match.start())
        is_bare = family.name == "cuda_oom" and not match[0].startswith("cuda")
        if is_bare and _NAMES_ANOTHER_DEVICE.search(before[-200:]):
            continue
        if family.name in PYTORCH_OOM:
            resume = match.start() + len(message)
            yield _Sighting(reading.of_pytorch_oom(message), message, before)
        elif family.name in _STATES_A_REQUEST:
            yield _Sighting(reading.requested(message), message, before)
        else:
            yield _Sighting({}, message, before)
            return


def _explanation(
    family: Family, sighting: _Sighting, others: tuple[str, ...], wording: Wording
) -> Explanation:
    facts = sighting.facts
    if family.name not in PYTORCH_OOM:
        return Explanation(
            family.name,
            facts,
            None,
            _worded(family.advice, wording),
            family.meaning,
            other_families=others,
        )
    cause, summary = oom_cause.judge(facts)
    traceback = sighting.before.rpartition(_TRACEBACK)[2].rpartition("outofmemory.")[2]
    loading = bool(_LOADING.search(traceback))
    advice = oom_cause.advice_for(cause, facts, reading.other_processes(sighting.message), loading)
    if loading and cause is None:
        advice.insert(0, oom_cause.WHILE_LOADING)
    missing = tuple(name for name in oom_cause.NEEDED if name not in facts)
    return Explanation(
        family.name, facts, cause, _worded(advice, wording), summary, missing, loading, others
    )


def _worded(advice: Iterable[str], wording: Wording) -> tuple[str, ...]:
    return tuple(re.sub(r"\$(\w+)", lambda verb: wording.mention(verb[1]), each) for each in advice)
