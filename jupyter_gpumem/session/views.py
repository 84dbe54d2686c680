"""Find the function that turns a result into a document."""

import importlib

from ..display.document import Document
from ..interpreter.collector import first_use
from ..results.fixes import Wording

# Each kind of result has a feature, and a function in the `messages.py` of that feature. They are
# given by name, so that a feature is imported only when it has something to show.
_VIEWS = {
    "Account": ("gpus", "account"),
    "Alert": ("warnings", "alert"),
    "Autoload": ("gpus", "autoload"),
    "Brief": ("diagnosis", "brief"),
    "Checkup": ("checkup", "checkup"),
    "Explanation": ("diagnosis", "explanation"),
    "Fixed": ("diagnosis", "fixed"),
    "Footer": ("tracking", "footer"),
    "History": ("tracking", "history"),
    "Holders": ("holders", "why"),
    "Killed": ("gpus", "killed"),
    "Notice": ("tracking", "notice"),
    "Parked": ("move", "parked"),
    "Picked": ("gpus", "picked"),
    "Reclaimed": ("move", "reclaimed"),
    "Release": ("keep", "release"),
    "Residents": ("gpus", "processes"),
    "Restored": ("keep", "restored"),
    "Resumed": ("move", "resumed"),
    "Spilled": ("spilling", "report"),
    "Waiting": ("keep", "waiting"),
    "Watched": ("peak", "report"),
}


def document_for(result: object, wording: Wording) -> Document:
    feature, function = _VIEWS[type(result).__name__]
    with first_use():
        messages = importlib.import_module(f"..{feature}.messages", __package__)
    document: Document = getattr(messages, function)(result, wording)
    return document
