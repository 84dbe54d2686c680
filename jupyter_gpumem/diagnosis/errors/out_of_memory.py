"""What filled the card at an out-of-memory error, and the remedies with what each would save."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...results.accounts import DeviceAccount
from ...results.diagnoses import Explanation, Remedy
from ...results.fixes import Wording
from ...results.holders import GRAPH, MODEL_ROLES, PARAMETERS, Holder, Holders
from ...tracking.span import Failure
from ...units import MIB, listed, size
from . import oom_cause
from .failure_context import FailureContext

_NO_BATCH_HELPS = (
    "The weights with their gradients and optimizer state do not fit, so no batch size will help. "
    "Use a smaller model, train fewer layers, or a leaner optimizer."
)


@dataclass
class OutOfMemory:
    """All the evidence of one error. It reads nothing itself."""

    from_message: Explanation
    context: FailureContext
    failure: Failure
    holders: Holders  # of the blocks that were there at the failure
    earlier_holders: Holders  # of those among them that are from before the span
    cards: Sequence[DeviceAccount] = ()

    def explanation(self, wording: Wording) -> Explanation:
        found, context = self.from_message, self.context
        least = max(MIB, found.facts["total"] / 200)
        remedies = [*self._clearing_up(wording), *self._freer_card(wording), *self._smaller_step()]
        remedies = [each for each in remedies if each.saves >= least]
        remedies.sort(key=lambda each: -each.saves)
        advice = []
        if context.loading:
            advice.append(oom_cause.WHILE_LOADING)
        elif self._weights_do_not_fit():
            advice.append(_NO_BATCH_HELPS)
        if found.cause == "outside_pytorch" or (found.cause != "tensors" and not context.loading):
            advice += found.advice
        is_complete = self.holders.complete and self.earlier_holders.complete
        saves = "Saves about" if is_complete else "Saves at least"
        advice += [f"{saves} {size(each.saves)}: {each.text}" for each in remedies]
        return replace(
            found,
            advice=tuple(advice or ["Keep fewer tensors at once, or work in smaller chunks."]),
            while_loading=context.loading,
            split=self._split,
            remedies=tuple(remedies),
            traceback_holds=sum(each.bytes for each in self.holders.holders if each._in_traceback),
            _at_least=not is_complete,
        )

    @cached_property
    def _split(self) -> dict[str, int]:
        """The card's blocks by what they were for. Unfound ones count as activations, unless the
        search was cut short: then they count for nothing, and every part is a lower bound."""
        earlier, sizes = self.earlier_holders, self.failure.sizes
        # A model that only hidden references still hold is a leftover, not the model being run.
        forgotten = [each for each in earlier.holders if each.hidden]
        split, earlier_in_use = {}, 0
        for role in MODEL_ROLES:
            split[role] = _part(self.holders.holders, role) - _part(forgotten, role)
            earlier_in_use += _part(earlier.holders, role) - _part(forgotten, role)
        earlier_bytes = sum(sizes[address] for address in self.failure.earlier)
        split["leftovers"] = max(0, earlier_bytes - earlier_in_use - earlier.unexplained)
        parts = self.holders.unexplained_parts
        not_searched = sum(part.bytes for part in parts if part.reason == "not_searched")
        split["activations"] = max(0, sum(sizes.values()) - sum(split.values()) - not_searched)
        return split

    def _weights_do_not_fit(self) -> bool:
        facts, split = self.from_message.facts, self._split
        if self.from_message.cause != "tensors":
            return False
        room = facts.get("reserved", 0) + facts.get("free", 0)
        if self.context.in_optimizer:
            needed = sum(split[role] for role in MODEL_ROLES) + facts["requested"]
            return needed > room - split["activations"] and split["leftovers"] < room / 4
        return self.context.in_backward and 2 * split[PARAMETERS] > room

    def _clearing_up(self, wording: Wording) -> Iterator[Remedy]:
        hidden = [each for each in self.earlier_holders.holders if each.hidden]
        dropped = listed([each.path for each in hidden])
        yield Remedy(sum(h.bytes for h in hidden), f"{wording.mention('clean')} drops {dropped}.")
        for each in self.earlier_holders.holders:
            of_model = sum(each.parts.get(role, 0) for role in MODEL_ROLES)
            if each._fix and not each.hidden and (each.deleted or of_model < each.bytes / 2):
                step = f"`{each.fix}`" if each._fix.is_one_line else wording.mention("why")
                yield Remedy(each.bytes, f"{step}, if `{each.path}` need not be on the card.")
                return

    def _freer_card(self, wording: Wording) -> Iterator[Remedy]:
        here = [card for card in self.cards if card.index == self.failure.device]
        others = [card for card in self.cards if card not in here and card.free]
        if not here or not others:
            return
        best = max(others, key=_room)
        if best.index is None:
            how = f"restart, then {wording.mention('pick')}"
        else:
            how = f"`cuda:{best.index}`"
        text = f"a freer card: {best.label} has {size(best.free)} free ({how})."
        yield Remedy(_room(best) - _room(here[0]), text)

    def _smaller_step(self) -> Iterator[Remedy]:
        context, split = self.context, self._split
        requested = self.from_message.facts["requested"]
        if context.loading:
            if not context.half_precision:
                saves = (split[PARAMETERS] + requested) // 2
                yield Remedy(saves, "half precision: `model.half()` before the move.")
            return
        has_model = context.in_model or context.in_backward or split[PARAMETERS]
        if not has_model or self._weights_do_not_fit():
            return
        graph = _part(self.holders.holders, GRAPH) - _part(self.earlier_holders.holders, GRAPH)
        if context.eval_with_graph:
            yield Remedy(graph, "`torch.no_grad()`: the model is in eval mode, yet built a graph.")
        elif graph or context.in_backward:
            saved = split["activations"] if context.in_backward else graph
            text = "checkpointing (`torch.utils.checkpoint`), at some cost in time."
            yield Remedy(saved * 2 // 3, text)
        if context.in_optimizer:
            return
        working = split["activations"] + requested
        how = "" if context.eval_with_graph else ", with gradient accumulation to train as before"
        yield Remedy(working // 2, f"half the batch{how} (`jupyter_gpumem.fit_batch` sizes it).")
        if not context.half_precision:
            # Autocast leaves some operations in float32, and keeps a half copy of the weights.
            saves = working * 2 // 5 - split[PARAMETERS] // 2
            yield Remedy(saves, 'half precision: `torch.autocast("cuda")`.')


def _part(holders: Iterable[Holder], role: str) -> int:
    return sum(each.parts.get(role, 0) for each in holders)


def _room(card: DeviceAccount) -> int:
    return sum(n or 0 for n in (card.free, card.allocated, card.cached, card.overhead))
