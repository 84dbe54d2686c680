"""What the questions answer with."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...results.fixes import Fix
from ..code.batch_size import BatchSize
from ..code.edits import Splice

NO_STEPS = Fix(())


@dataclass(frozen=True)
class Batch:
    """What `fix` needs to find a batch that fits."""

    length: int
    typed: BatchSize | None
    estimate: int  # This length should fit, where the model cannot be called again.
    trains: bool
    grad_enabled: bool
    autocast: str | None  # It names the data type.
    missing_state: int  # The optimizer will allocate this many bytes more.
    held_elsewhere: int  # The step had this many bytes of activations outside the failed call.
    obstacle: str  # It says why the typed number cannot change by itself, if so.
    calls_left: int  # The step calls the model this often from here on, before its backward pass.
    accumulation: str | None  # The library accumulates gradients with this setting.


@dataclass(frozen=True)
class Proposal:
    """A remedy, before its cells and its room are planned. With only a text, it is advice."""

    saves: int
    text: str
    splices: Sequence[Splice] = ()
    steps: Fix = NO_STEPS  # `fix` runs these first.
    batch: Batch | None = None
    mends: bool = False  # A rerun is expected to work even if there are no splices and no batch.

    @property
    def is_advice(self) -> bool:
        return not (self.splices or self.batch or self.mends)


@dataclass(frozen=True)
class Finding:
    """One answer to what filled the GPU."""

    headline: str
    proposals: Sequence[Proposal] = ()
    bytes: int = 0  # The step did not need these.
    label: str = ""  # It names them in the account.
    recurs: bool = False  # Another run would fill the GPU again, however much room it got.
    notes: Sequence[str] = ()
    is_a_graph: bool = False
    is_the_last_error: bool = False  # Most of it is the traceback of the previous error.
