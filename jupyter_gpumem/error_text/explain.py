"""From error text to its family, facts, cause and advice. Needs no GPU and no PyTorch."""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from ..errors import GpumemError
from ..results.diagnoses import Explanation
from ..results.fixes import Wording
from . import facts as reading
from . import general, log_text, notebooks, oom_cause, vendors
from .engines import ENGINES
from .families import AFTER_THE_GENERAL, FAMILIES
from .family import Facts, Family, squeeze
from .general import GENERAL, GENERAL_RAM
from .reports import REPORTS

PYTORCH_OOM = ("cuda_oom", "hip_oom", "xpu_oom")
_STATES_A_REQUEST = ("mps_oom", "cupy_oom", "jax_oom", "host_oom", "gpu_oom")
_NAMES_ANOTHER_DEVICE = squeeze(r"(?:hip|xpu) out of memory|mps backend out of memory")
_LOADING = squeeze(
    r"in_apply|_apply\(self|self\._apply\(|in(?:\w{1,40}\.)?(?:from_pretrained|load_state_dict)"
    r"|(?:model|net|pipe)\w{0,20}(?:\([^()]{0,80}\))?\.(?:to|cuda)\([^()]{0,60}\)[\^~]{0,200}"
    r"[\w.]{0,40}:?$"
)
_TRACEBACK = "traceback(mostrecentcalllast)"
_CONTEXT, _NEAR = 6000, 250  # characters, squeezed
_LONGEST_TABLE = 10_000
_MOST_MESSAGES_PER_PIECE = 2000


class _Sighting(NamedTuple):
    facts: Facts
    message: str
    before: str


def explain_file(path: str | os.PathLike[str], wording: Wording) -> Explanation:
    try:
        with open(os.path.expanduser(path), "rb") as stream:
            return explain_text(log_text.read(stream), wording)
    except OSError as error:
        raise GpumemError(f"Cannot read {path}: {error.strerror}.") from None


def explain_text(log: str, wording: Wording) -> Explanation:
    log_text.check_size(log)
    cells = notebooks.failed_cells(log)
    if cells is not None:
        return _of_a_notebook(cells, wording)
    return _of_sightings(_best_sightings(log), wording)


def _of_a_notebook(cells: list[notebooks.FailedCell], wording: Wording) -> Explanation:
    """Of the errors that are likeliest to have caused the others, it takes the last."""
    found = []
    for cell in cells:
        best = _best_sightings(cell.text) if cell.text.strip() else {}
        errors = {family: best[family] for family in best if family not in REPORTS}
        if errors:
            found.append((cell, errors))
    if not found:
        return Explanation(None, summary="No output of this notebook has a GPU or memory error.")
    cell, errors = min(reversed(found), key=lambda pair: FAMILIES.index(next(iter(pair[1]))))
    explained = _of_sightings(errors, wording)
    return replace(explained, cell=cell.execution_count, _position=cell.position)


def _of_sightings(best: dict[Family, _Sighting], wording: Wording) -> Explanation:
    if not best:
        return Explanation(None)
    family, *others = best
    sighting = best[family]
    found = (
        _pytorch_oom(family, sighting) if family.name in PYTORCH_OOM else _other(family, sighting)
    )
    vendor = vendors.of(sighting.before[-40:] + sighting.message[:1000])
    # An engine's message has the words of the driver's and the host's errors too.
    implied = (family.name, "driver_oom", "host_oom") if family in ENGINES else (family.name,)
    names = {each.name: None for each in others if each is not GENERAL and each.name not in implied}
    return replace(
        found,
        summary=vendors.worded(found.summary, vendor, wording),
        advice=tuple(vendors.worded(each, vendor, wording) for each in found.advice),
        other_families=tuple(names),
    )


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
    if best.keys() <= set(AFTER_THE_GENERAL) and (report := general.report_in(log)):
        message = "".join(log_text.squeezed(report.line))
        family = GENERAL if report.is_about_a_gpu else GENERAL_RAM
        best[family] = _Sighting(reading.of_any_report(message), "", "")
    return {family: best[family] for family in FAMILIES if family in best}


def _fullness(sighting: _Sighting) -> int:
    return sum(name in sighting.facts for name in oom_cause.NEEDED)


def _sightings(family: Family, text: str) -> Iterator[_Sighting]:
    resume = 0
    for match in islice(family.pattern.finditer(text), _MOST_MESSAGES_PER_PIECE):
        start = match.start()
        if start < resume:
            continue
        if family.near and not family.near.search(text, max(0, start - _NEAR), match.end() + _NEAR):
            continue
        before = text[max(0, start - _CONTEXT) : start]
        if family.read:
            yield _Sighting({}, text[start : start + _LONGEST_TABLE], before)
            continue
        message = reading.message_at(text, start)
        is_bare = family.name == "cuda_oom" and not match[0].startswith("cuda")
        if is_bare and _NAMES_ANOTHER_DEVICE.search(before[-200:]):
            continue
        if family.name in PYTORCH_OOM:
            resume = start + len(message)
            yield _Sighting(reading.of_pytorch_oom(message), message, before)
        elif family.name in _STATES_A_REQUEST:
            yield _Sighting(reading.requested(message), message, before)
        else:
            yield _Sighting({}, message, before)
            return


def _other(family: Family, sighting: _Sighting) -> Explanation:
    facts, meaning, advice = sighting.facts, family.meaning, family.advice
    if family.read and (details := family.read(sighting.before, sighting.message)):
        facts, meaning, advice = details.facts, details.meaning or meaning, details.advice or advice
    return Explanation(family.name, facts, None, advice, meaning)


def _pytorch_oom(family: Family, sighting: _Sighting) -> Explanation:
    facts = sighting.facts
    if "free(accordingtocuda)" in sighting.message and "allocated" in facts:
        # cudaMallocAsync states no cache, since the driver takes that back before it refuses.
        facts = {"reserved": facts["allocated"], **facts}
    cause, summary, also = oom_cause.judge(facts)
    traceback = sighting.before.rpartition(_TRACEBACK)[2].rpartition("outofmemory.")[2]
    loading = bool(_LOADING.search(traceback))
    advice = oom_cause.advice_for(cause, facts, reading.other_processes(sighting.message), loading)
    if loading and cause is None:
        advice.insert(0, oom_cause.WHILE_LOADING)
    missing = tuple(name for name in oom_cause.NEEDED if name not in facts)
    return Explanation(
        family.name, sighting.facts, cause, tuple(advice), summary, missing, loading, also=also
    )
