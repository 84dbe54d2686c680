"""Explain the error in a paste, a log file or a saved notebook."""

import os
from dataclasses import replace

from ..errors import GpumemError
from ..results.diagnoses import Explanation
from ..results.fixes import Wording
from . import facts, log_text, messages, oom_cause, search
from .families import ANY_FULL_GPU, ENGINE_ERRORS, FAMILIES, TABLES, Family
from .log_text import FailedCell, any_of
from .search import PYTORCH_OOM, Sighting

__all__ = ["PYTORCH_OOM", "explain_file", "explain_text", "family_of"]

# A traceback shows that weights were being moved to the GPU in any of these ways.
_LOADS_WEIGHTS = any_of(
    # `Module.to` and `Module.cuda` work through `_apply`.
    "in _apply",
    r"_apply\(self",
    r"self\._apply\(",
    r"in (?:\w{1,40}\.)? (?:from_pretrained|load_state_dict)",
    # The last line is like `model.to(device)`. Only carets and the exception's name follow it.
    r"(?:model|net|pipe)\w{0,20} (?:\([^()]{0,80}\))? \.(?:to|cuda) \([^()]{0,60}\)"
    r"[\^~]{0,200} [\w.]{0,40}:? $",
)


def explain_file(path: str | os.PathLike[str], wording: Wording) -> Explanation:
    try:
        with open(os.path.expanduser(path), "rb") as stream:
            return explain_text(log_text.read(stream), wording)
    except OSError as error:
        raise GpumemError(f"Cannot read {path}: {error.strerror}.") from None


def explain_text(log: str, wording: Wording) -> Explanation:
    log_text.check_size(log)
    cells = log_text.failed_cells(log)
    if cells is not None:
        return _explain_notebook(cells, wording)
    return _explain_errors(search.errors_in(log), wording)


def family_of(message: str) -> str | None:
    """Name the family of an error, without explaining it."""
    errors = search.errors_in(message)
    if not errors:
        return None
    return next(iter(errors)).name


def _explain_notebook(cells: list[FailedCell], wording: Wording) -> Explanation:
    """Explain the error that is likeliest to have caused the others, in its last cell."""
    errors_by_cell = {}
    for cell in cells:
        errors = search.errors_in(cell.text)
        for table in TABLES:
            errors.pop(table, None)
        if errors:
            errors_by_cell[cell] = errors
    if not errors_by_cell:
        return Explanation(None, summary=messages.NO_ERROR_IN_THE_NOTEBOOK)

    def rank(cell: FailedCell) -> int:
        return min(FAMILIES.index(family) for family in errors_by_cell[cell])

    chosen = min(reversed(errors_by_cell), key=rank)
    explanation = _explain_errors(errors_by_cell[chosen], wording)
    return replace(explanation, cell=chosen.execution_count, _position=chosen.position)


def _explain_errors(errors: dict[Family, Sighting], wording: Wording) -> Explanation:
    """Explain the first of these errors, and name the others."""
    if not errors:
        return Explanation(None)
    family, *others = errors
    sighting = errors[family]
    if family.name in PYTORCH_OOM:
        explanation = _explain_pytorch_oom(family, sighting)
    else:
        explanation = _explain_by_family(family, sighting)
    words = messages.words_for_the_make(sighting.before[-40:] + sighting.message[:1000])
    return replace(
        explanation,
        summary=messages.fill_in(explanation.summary, words, wording),
        advice=tuple(messages.fill_in(line, words, wording) for line in explanation.advice),
        other_families=_names_of_separate_errors(family, others),
    )


def _names_of_separate_errors(family: Family, others: list[Family]) -> tuple[str, ...]:
    """Leave out the families that match only because they share words with the main error."""
    implied = {family.name}
    if family in ENGINE_ERRORS:
        implied |= {"driver_oom", "host_oom"}
    names = []
    for other in others:
        if other is not ANY_FULL_GPU and other.name not in implied and other.name not in names:
            names.append(other.name)
    return tuple(names)


def _explain_by_family(family: Family, sighting: Sighting) -> Explanation:
    details = None
    if family.read_details:
        details = family.read_details(sighting.before, sighting.message)
    if details is None:
        return Explanation(
            family.name, sighting.facts, advice=family.advice, summary=family.meaning
        )
    return Explanation(
        family.name,
        details.facts,
        advice=details.advice or family.advice,
        summary=details.meaning or family.meaning,
    )


def _explain_pytorch_oom(family: Family, sighting: Sighting) -> Explanation:
    known = dict(sighting.facts)
    if "free(accordingtocuda)" in sighting.message and "allocated" in known:
        # cudaMallocAsync states no cache, because the driver takes that back before it refuses.
        known.setdefault("reserved", known["allocated"])
    verdict = oom_cause.judge(known)
    while_loading = _failed_while_loading(sighting)
    other_processes = facts.other_processes(sighting.message)
    return Explanation(
        family.name,
        sighting.facts,
        cause=verdict.cause,
        also=verdict.also,
        summary=messages.oom_summary(verdict.cause, known),
        advice=messages.oom_advice(verdict.cause, known, other_processes, while_loading),
        missing=oom_cause.missing_from(known),
        while_loading=while_loading,
    )


def _failed_while_loading(sighting: Sighting) -> bool:
    """Look only at this error's own traceback, and not at those of earlier errors."""
    _, _, traceback = sighting.before.rpartition("traceback(mostrecentcalllast)")
    _, _, traceback = traceback.rpartition("outofmemory.")
    return bool(_LOADS_WEIGHTS.search(traceback))
