"""Turn a result into a document, and a document into text or HTML."""

from collections.abc import Callable
from typing import Any

from ..results import accounts, actions, diagnoses
from ..results.cells import Footer, History
from ..results.fixes import Wording
from ..results.holders import Holders
from ..results.watched import Watched
from . import cards, cells, findings, holders, keeping, moves, reclaimed, watched
from .document import Document

_VIEWS: dict[type, Callable[[Any, Wording], Document]] = {
    accounts.Account: cards.account,
    accounts.Residents: cards.processes,
    actions.Autoload: cards.autoload,
    actions.Killed: cards.killed,
    actions.Parked: moves.parked,
    actions.Picked: cards.picked,
    actions.Reclaimed: reclaimed.reclaimed,
    actions.Release: keeping.release,
    actions.Restored: keeping.restored,
    actions.Resumed: moves.resumed,
    actions.Waiting: keeping.waiting,
    diagnoses.Alert: holders.alert,
    diagnoses.Brief: findings.brief,
    diagnoses.Checkup: findings.checkup,
    diagnoses.Explanation: findings.explanation,
    diagnoses.Fixed: findings.fixed,
    diagnoses.Notice: findings.notice,
    Footer: cells.footer,
    History: cells.history,
    Holders: holders.why,
    Watched: watched.report,
}


def document_for(result: object, wording: Wording) -> Document:
    return _VIEWS[type(result)](result, wording)
