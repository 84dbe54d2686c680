"""Ask the questions in order, and choose the answer that explains the failure."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from ...machine import host_memory, nvml_thread
from ...results.diagnoses import Explanation
from ...results.holders import GRADIENTS, GRAPH, MODEL_ROLES, OPTIMIZER_STATE, PARAMETERS, Holders
from ...tracking import own_account
from ...units import size
from . import (
    batch,
    plans as course,
    graphs,
    growth,
    leftovers,
    long_graphs,
    outside,
    request,
    room,
    library_settings as switches,
    weights,
)
from .plans import Course
from .findings import Finding, Proposal
from .room import Room
from .evidence import ACTIVATIONS, INPUTS, UNTRACED, Scene

_ROWS = {
    PARAMETERS: "weights",
    GRADIENTS: "gradients",
    OPTIMIZER_STATE: "optimizer state",
    INPUTS: "tensors from earlier cells",
    ACTIVATIONS: "this step's activations and temporaries",
    UNTRACED: "not traced in the time allowed",
}
_UNDECIDED = "the measurements do not point to one cause."
_MOST_REMEDIES = 5


class Verdict:
    """For one scene. `from_message` is what the error's own numbers say."""

    def __init__(
        self, scene: Scene, from_message: Explanation, handled: BaseException | None
    ) -> None:
        self._scene, self._from_message, self._room = scene, from_message, Room(scene)
        self._holders = scene.search.holders(lambda address, _: address in scene.failure.sizes)
        reading, device = nvml_thread.read(nvml_thread.BRIEF), scene.failure.request.device
        self._cards = own_account.devices(reading)
        card = next((card for card in self._cards if card.index == device), None)
        neighbours = own_account.neighbours(device, reading)
        self._others = list(outside.held_by_others(scene, card, neighbours))
        self._unneeded = [
            *leftovers.of_the_handled_error(scene, handled),
            *leftovers.from_before(scene),
            *leftovers.of_this_run(scene),
            *switches.predictions_of_a_trainer(scene, host_memory.available().bytes / 2),
            *growth.in_containers(scene),
            *long_graphs.find(scene),
            *growth.in_an_unfinished_list(scene),
        ]
        self._unneeded.sort(key=lambda finding: -finding.bytes)
        self._graphs = list(graphs.unneeded(scene))

    @property
    def blames_the_last_error(self) -> bool:
        largest = self._unneeded[:1]
        return any(each.is_the_last_error for each in largest) and self._is_enough(largest)

    def explain(self) -> tuple[Explanation, list[Course]]:
        scene = self._scene
        cause = next(self._causes())
        proposals = islice(self._proposals(cause), _MOST_REMEDIES)
        courses = [course.plan(scene, self._room, proposal) for proposal in proposals]
        needed = scene.needed
        needed[ACTIVATIONS] += needed[GRAPH]
        split = {role: needed[role] for role in MODEL_ROLES}
        split["leftovers"] = needed[INPUTS] + sum(finding.bytes for finding in self._unneeded)
        split[ACTIVATIONS] = needed[ACTIVATIONS] + sum(finding.bytes for finding in self._graphs)
        rows = [
            (each.bytes, each.label) for each in (*self._unneeded, *self._graphs, *self._others)
        ]
        rows += [(needed[role], label) for role, label in _ROWS.items()]
        rows = sorted((row for row in rows if row[0] >= scene.room / 200), reverse=True)
        free = size(scene.facts.get("free"))
        rows.append((scene.requested, f"requested{_where(scene)}, with {free} free"))
        remedies = tuple(each.remedy for each in courses)
        explanation = replace(
            self._without_own_context(self._from_message),
            summary=f"Out of GPU memory: {cause.headline}",
            advice=(*cause.notes, *(remedy.text for remedy in remedies)),
            while_loading=scene.step.phase in ("loading", "checkpoint"),
            split=split,
            remedies=remedies,
            traceback_holds=_in_the_traceback(self._holders),
            holders=self._holders.holders,
            _findings=tuple(cause.notes),
            _account=tuple(rows),
        )
        return explanation, courses

    def _causes(self) -> Iterator[Finding]:
        """The first is the answer."""
        scene, cause = self._scene, self._from_message.cause
        if cause == "card_had_room":
            yield Finding(f"{size(scene.facts['free'])} was free.", notes=self._from_message.advice)
        if cause == "limit":
            yield from outside.limit(scene)
        recurring = [each for each in self._unneeded if each.recurs]
        largest = [each for each in recurring if each.bytes >= scene.room / 4] + self._unneeded
        if self._is_enough(self._unneeded) and not self._has_a_larger_graph():
            yield largest[0]
        yield from self._graphs
        if self._others and scene.least_need <= scene.room + self._others[0].bytes:
            yield from self._others
        yield from request.out_of_proportion(scene)
        if cause == "fragmentation":
            yield from outside.fragmentation(scene, self._holders)
        too_large = list(batch.too_large(scene, self._room))
        for data in weights.data_on_the_gpu(scene):
            smaller = [each.proposals[0] for each in too_large]
            yield replace(data, proposals=[*data.proposals, *smaller])
        yield from weights.do_not_fit(scene)
        yield from too_large
        if scene.requested > scene.room:
            text = "Check the shapes on that line for a broadcast, or do the work in parts."
            headline = f"one request, of {size(scene.requested)}, is more than the GPU has."
            yield Finding(headline, [Proposal(scene.requested // 2, text)])
        text = f"See what holds the memory, with {scene.wording.mention('why')}."
        yield Finding(_UNDECIDED, [Proposal(0, text)])

    def _is_enough(self, findings: Sequence[Finding]) -> bool:
        """Part way through a model, the rest of it will want more."""
        scene, saves = self._scene, sum(finding.bytes for finding in findings)
        if not saves or scene.least_need > scene.room:
            return any(each.recurs and each.bytes > scene.room / 2 for each in findings)
        if all(each.recurs for each in findings) and saves < scene.room / 10:
            return False
        if scene.step.phase == "backward":
            return saves >= min(scene.working / 4, 3 * scene.requested)
        return scene.step.phase != "forward" or saves >= scene.working / 4

    def _has_a_larger_graph(self) -> bool:
        return bool(self._graphs) and self._graphs[0].bytes > self._unneeded[0].bytes

    def _proposals(self, cause: Finding) -> Iterator[Proposal]:
        scene, own = self._scene, list(cause.proposals)
        others = [each for each in self._unneeded if each is not cause]
        if cause.is_a_graph and (splices := graphs.no_grad(scene)):
            no_grad = Proposal(
                cause.bytes, "Run it under `torch.no_grad()`.", splices, own[0].steps
            )
            is_local = all(each.source is scene.stack.notebook.running for each in own[0].splices)
            is_only_detached = not any(".cpu()" in each.text for each in own[0].splices)
            comes_second = own[0].splices and (is_local or not is_only_detached)
            own.insert(1 if comes_second else 0, no_grad)
        if own and not own[0].is_advice:
            own[0] = self._joined(own[0], cause, others)
        helping = [each.proposals[0] for each in (*others, *self._others) if each.proposals]
        helping = [each for each in helping if each.saves >= scene.room / 10 and each not in own]
        yield from chain(own[:1], outside.freer_gpu(scene, self._cards), own[1:])
        if not cause.bytes:
            yield from (
                replace(each, text=f"For {size(each.saves)} more: {each.text}") for each in helping
            )

    def _joined(self, first: Proposal, cause: Finding, others: Sequence[Finding]) -> Proposal:
        """With the other large findings' own remedies, and a check that the batch then fits."""
        scene = self._scene
        large = [each for each in others if each.bytes >= scene.room / 10 and each.proposals]
        joining = [each.proposals[0] for each in large if not each.proposals[0].is_advice]
        may_not_do = first.mends and cause in self._unneeded and scene.step.model_call
        return replace(
            first,
            saves=first.saves + sum(each.saves for each in joining),
            splices=[*first.splices, *(splice for each in joining for splice in each.splices)],
            steps=room.merged(each.steps for each in (first, *joining)),
            batch=batch.describe(scene, self._room) if may_not_do else first.batch,
        )

    def _without_own_context(self, found: Explanation) -> Explanation:
        """The message alone cannot tell this kernel's context from another process."""
        if self._others:
            return found
        also = tuple(each for each in found.also if each != "outside_pytorch")
        if found.cause != "outside_pytorch":
            return replace(found, also=also)
        return replace(found, cause="tensors", also=tuple(c for c in also if c != "tensors"))


def _where(scene: Scene) -> str:
    return f" by {scene.stack.users[-1][1]}" if scene.stack.users else ""


def _in_the_traceback(holders: Holders) -> int:
    return sum(holder.bytes for holder in holders.holders if holder._in_traceback)
