"""Explain an error in the kernel where it happened, where much more than its text is known."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..holders import blocks
from ..holders.answer import Holder
from ..holders.claims import GRAPH, MODEL_ROLES, PARAMETERS
from ..holders.report import find_holders_of
from ..ledger import own_account
from ..ledger.account import DeviceAccount
from ..ledger.origins import Origins
from ..ledger.residents import census
from ..probes import allocator, nvml_thread, pytorch
from ..probes.cuda_driver import MASK
from ..probes.nvml import Reading
from ..probes.objects import class_name, is_a
from ..probes.shell import Shell, variable_names
from ..units import MIB, counted, listed, size
from . import frameworks, oom_cause, scene
from .explain import Explanation, Remedy, explain_text
from .scene import Scene

_SEARCH_SECONDS = 2.0
_HIDES_A_FULL_CARD = ("cublas_init", "cudnn_init", "driver_oom", "device_busy", "nvml_assert")


class Failure(NamedTuple):
    """One card's blocks at the moment of an out-of-memory error."""

    device: int
    sizes: dict[int, int]
    earlier: set[int]  # those from before the cell


def explain_error(
    error: BaseException, shell: Shell, origins: Origins, failure: Failure | None
) -> Explanation | None:
    found = explain_text(f"{class_name(type(error))}: {error}"[:20_000])
    if found.family is None and error.__cause__ is not None:
        error = error.__cause__
        found = explain_text(f"{class_name(type(error))}: {error}"[:20_000])
    if found.family is None or (
        found.family == "nonscalar_loss" and not _uses_data_parallel(shell)
    ):
        return None
    if found.family == "invalid_device" and allocator.devices():
        mask = f"{MASK} is {os.environ[MASK]!r}" if MASK in os.environ else f"{MASK} is not set"
        seen = f"This kernel sees {counted(len(allocator.devices()), 'card')}, and {mask}."
        return replace(found, advice=(seen, *found.advice))
    if found.family in _HIDES_A_FULL_CARD:
        cards = own_account.devices(nvml_thread.read(nvml_thread.BRIEF))
        free = [f"{size(card.free)} on {card.label}" for card in cards if card.free is not None]
        return (
            replace(found, advice=(f"Free now: {listed(free, 4)}.", *found.advice))
            if free
            else found
        )
    if failure is None or found.cause is None or blocks.obstacle():
        return found
    return _OutOfMemory(found, scene.read(error), failure, shell, origins).explanation()


def _uses_data_parallel(shell: Shell) -> bool:
    torch = pytorch.loaded()
    values = (shell.user_ns.get(name) for name in variable_names(shell))
    several_cards = sum(bool(level.turnover) for level in allocator.counters()) > 1
    return several_cards or bool(torch and any(is_a(v, torch.nn.DataParallel) for v in values))


class _OutOfMemory:
    def __init__(
        self, found: Explanation, doing: Scene, failure: Failure, shell: Shell, origins: Origins
    ) -> None:
        self._found, self._doing, self._failure = found, doing, failure
        everything, older = find_holders_of(
            shell,
            origins,
            _SEARCH_SECONDS,
            lambda address, _: address in failure.sizes,
            lambda address, _: address in failure.earlier,
        )
        self._holders, self._older = everything.holders, older.holders
        # A model that only IPython still holds is a leftover, not the model being run.
        forgotten = [each for each in self._older if each.hidden]
        self._split = {
            role: _part(self._holders, role) - _part(forgotten, role) for role in MODEL_ROLES
        }
        in_use = sum(_part(self._older, role) - _part(forgotten, role) for role in MODEL_ROLES)
        earlier = sum(map(failure.sizes.__getitem__, failure.earlier))
        self._split["leftovers"] = max(0, earlier - in_use - older.unexplained)
        self._split["activations"] = sum(failure.sizes.values()) - sum(self._split.values())
        self._reading: Reading = nvml_thread.read(nvml_thread.BRIEF)

    def explanation(self) -> Explanation:
        found, doing = self._found, self._doing
        remedies = sorted(
            (
                each
                for each in self._remedies()
                if each.saves >= max(MIB, found.facts["total"] / 200)
            ),
            key=lambda each: -each.saves,
        )
        advice = [f"Saves about {size(each.saves)}: {each.text}" for each in remedies]
        if found.cause == "outside_pytorch":
            advice = [*(self._outsiders() or found.advice), *advice]
        elif found.cause != "tensors" and not doing.loading:
            advice = [*found.advice, *advice]
        if doing.loading:
            advice.insert(0, oom_cause.WHILE_LOADING)
        elif self._weights_do_not_fit():
            advice.insert(
                0,
                "The weights with their gradients and optimizer state do not fit, so no batch size "
                "will help. Use a smaller model, train fewer layers, or a leaner optimizer.",
            )
        held = sum(h.bytes for h in self._holders if h.path.startswith("last traceback"))
        return replace(
            found,
            advice=tuple(advice or ["Keep fewer tensors at once, or work in smaller chunks."]),
            while_loading=doing.loading,
            split=self._split,
            remedies=tuple(remedies),
            traceback_holds=held,
        )

    def _weights_do_not_fit(self) -> bool:
        facts = self._found.facts
        weights = sum(self._split[role] for role in MODEL_ROLES)
        room = facts.get("reserved", 0) + facts.get("free", 0)
        if self._found.cause != "tensors":
            return False
        if self._doing.in_optimizer:
            return weights + facts["requested"] > room - self._split["activations"] and (
                self._split["leftovers"] < room / 4
            )
        return self._doing.in_backward and 2 * self._split[PARAMETERS] > room

    def _remedies(self) -> Iterator[Remedy]:
        doing, split = self._doing, self._split
        hidden = [each for each in self._older if each.hidden]
        yield Remedy(
            sum(each.bytes for each in hidden),
            f"`%gpumem clean` drops {listed([each.path for each in hidden])}.",
        )
        for each in self._older:
            loose = each.bytes - sum(each.parts.get(role, 0) for role in MODEL_ROLES)
            if not each.hidden and each.fix and (each.deleted or loose > each.bytes / 2):
                step = each.fix if "\n" not in each.fix else "%gpumem why"
                yield Remedy(each.bytes, f"`{step}`, if `{each.path}` need not be on the card.")
                break
        yield from self._freer_card()
        requested = self._found.facts["requested"]
        working = split["activations"] + requested
        if doing.loading:
            if not doing.half_precision:
                saves = (split[PARAMETERS] + requested) // 2
                yield Remedy(saves, "half precision: `model.half()` before the move.")
            return
        if self._weights_do_not_fit() or not (
            doing.in_model or doing.in_backward or split[PARAMETERS]
        ):
            return
        graph = _part(self._holders, GRAPH) - _part(self._older, GRAPH)
        if doing.eval_with_graph:
            yield Remedy(graph, "`torch.no_grad()`: the model is in eval mode, yet built a graph.")
        elif graph or doing.in_backward:
            saves = (split["activations"] if doing.in_backward else graph) * 2 // 3
            yield Remedy(saves, "checkpointing (`torch.utils.checkpoint`), at some cost in time.")
        if not doing.in_optimizer:
            how = "" if doing.eval_with_graph else ", with gradient accumulation to train as before"
            yield Remedy(
                working // 2, f"half the batch{how} (`jupyter_gpumem.fit_batch` sizes it)."
            )
        if not doing.half_precision and not doing.in_optimizer:
            # Autocast leaves some operations in float32, and keeps a half copy of the weights.
            saves = working * 2 // 5 - split[PARAMETERS] // 2
            yield Remedy(saves, 'half precision: `torch.autocast("cuda")`.')

    def _freer_card(self) -> Iterator[Remedy]:
        cards = own_account.devices(self._reading)
        here = next((card for card in cards if card.index == self._failure.device), None)
        others = [card for card in cards if card is not here and card.free]
        if here and others:
            best = max(others, key=_room)
            how = "restart, then `%gpumem pick`" if best.index is None else f"`cuda:{best.index}`"
            text = f"a freer card: {best.label} has {size(best.free)} free ({how})."
            yield Remedy(_room(best) - _room(here), text)

    def _outsiders(self) -> list[str]:
        uuid = allocator.devices()[self._failure.device].uuid
        own = own_account.entry.identify(self._reading, own_account.uses())
        residents = census(self._reading, {own: os.getpid()} if own else None).processes
        named = [
            f"{'orphan' if each.kind == 'orphan' else each.notebook or each.name or 'process'} "
            f"(pid {each.pid}, {size(each.bytes)})"
            for each in residents
            if each.uuid == uuid and each.pid != own
        ]
        advice = [f"Also on the card: {listed(named)}. See `%gpumem processes`."] if named else []
        facts = self._found.facts
        own_share = facts.get("process", 0) - facts.get("reserved", 0)
        if own_share > 1024 * MIB:
            suspects = listed(frameworks.imported()) or "a library with its own allocator"
            advice.append(f"{size(own_share)} of it is in this same process: {suspects}.")
        return advice + (frameworks.greedy()[:1] if own_share > 1024 * MIB or not named else [])


def _part(holders: Iterable[Holder], role: str) -> int:
    return sum(each.parts.get(role, 0) for each in holders)


def _room(card: DeviceAccount) -> int:
    return sum(n or 0 for n in (card.free, card.allocated, card.cached, card.overhead))
