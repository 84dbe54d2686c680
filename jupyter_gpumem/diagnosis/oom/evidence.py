"""All that is known of one error, and the arithmetic that the remedies share."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...results.accounts import DeviceAccount, Resident
from ...results.diagnoses import Explanation
from ...results.holders import PARAMETERS, Holders
from ...units import size
from .dialects import Dialect
from .step import Step
from .surplus import ACTIVATIONS, INPUTS, Surplus


@dataclass(frozen=True)
class Evidence:
    """Names and numbers only."""

    from_message: Explanation
    device: int
    requested: int
    step: Step
    surplus: Surplus
    dialect: Dialect = field(default_factory=Dialect)
    holders: Holders = field(default_factory=Holders)  # of all the blocks that were there
    cards: Sequence[DeviceAccount] = ()
    neighbours: Sequence[Resident] = ()  # the other processes on the card
    torch: str = "torch"  # code that gives the module
    can_expand: bool = False  # whether expandable segments are off, and could be turned on
    is_repeat: bool = False  # the last error was this same cell's

    @property
    def room(self) -> int:
        """All that PyTorch could have had of the card."""
        facts = self.from_message.facts
        room = facts.get("reserved", facts.get("allocated", 0)) + facts.get("free", 0)
        return min(room, facts.get("allowed", room))

    @property
    def traceback_holds(self) -> int:
        return sum(each.bytes for each in self.holders.holders if each._in_traceback)

    def sized(self, amount: int) -> str:
        """An amount that the search has found, in words."""
        return size(amount) if self.holders.complete else f"at least {size(amount)}"

    @property
    def working(self) -> int:
        return self.surplus.needed.get(ACTIVATIONS, 0)

    @property
    def fixed_need(self) -> int:
        """What the step needs whatever the batch: its weights, and what training them takes."""
        step, needed = self.step, self.surplus.needed
        weights = max(step.weights, needed.get(PARAMETERS, 0))
        if step.phase == "loading":
            return weights + needed.get(INPUTS, 0)
        if not step.trains or step.optimizer is None:
            return weights
        return weights + step.optimizer.trained + step.optimizer.state + step.optimizer.temporary

    @property
    def least_need(self) -> int:
        """A failure shows only how far the step had got."""
        return max(sum(self.surplus.needed.values()) + self.requested, self.fixed_need)

    @property
    def shortfall(self) -> int:
        """The least that must go for the step to get any further."""
        return max(0, self.least_need + self.surplus.bytes - self.room)
