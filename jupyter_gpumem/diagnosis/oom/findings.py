"""The records with which the checks answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ...results.fixes import Fix
from ..code.batch_size import TypedSize
from ..code.edits import Splice

NO_STEPS = Fix(())


class Spilling(Enum):
    """How well `%%gpuspill` answers a finding."""

    HELPS = auto()
    IS_SECOND_BEST = auto()  # A small change by hand removes the need altogether.
    IS_NO_ANSWER = auto()  # The code is wrong, or the GPU was not full.


@dataclass(frozen=True)
class Batch:
    """What `fix` needs to find a batch that fits."""

    length: int
    typed: TypedSize | None
    estimate: int  # This length should fit. It is used if the model cannot be called again.
    trains: bool
    grad_enabled: bool
    autocast: str | None  # This names the data type.
    missing_state: int  # The optimizer will allocate this many bytes more.
    held_elsewhere: int  # The step had this many bytes of activations outside the failed call.
    obstacle: str  # This says why the typed number cannot change by itself, or is empty.
    calls_left: int  # The step calls the model this often from here on, before its backward pass.
    accumulation: str | None  # The library accumulates gradients with this setting.


@dataclass(frozen=True)
class Proposal:
    """A remedy whose rerun has not been planned yet. With only a text, it is advice."""

    saves: int
    text: str
    splices: Sequence[Splice] = ()
    steps: Fix = NO_STEPS  # `fix` runs these first.
    batch: Batch | None = None
    steps_suffice: bool = False  # The cell is expected to run after the steps, with no edit.
    spills: bool = False  # The cell runs again under `%%gpuspill`.

    @property
    def is_advice(self) -> bool:
        return not (self.splices or self.batch or self.steps_suffice or self.spills)


@dataclass(frozen=True)
class Finding:
    """One answer to what filled the GPU."""

    headline: str
    proposals: Sequence[Proposal] = ()
    bytes: int = 0  # The step did not need these.
    label: str = ""  # This names those bytes in the table.
    recurs: bool = False  # Another run would fill the GPU again, however much room it got.
    notes: Sequence[str] = ()
    is_a_graph: bool = False
    is_the_last_error: bool = False  # Most of it is the traceback of the previous error.
    final_bytes: float = 0  # It would grow to this size by the loop's end.
    emptying: Fix = NO_STEPS  # This takes out what the failed run has put in.
    spilling: Spilling = Spilling.HELPS


def advice_last(proposals: Sequence[Proposal]) -> list[Proposal]:
    return sorted(proposals, key=lambda proposal: proposal.is_advice)
