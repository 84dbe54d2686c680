"""Run the checks in order, and choose the finding that explains the failure."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from ...machine import nvml_thread
from ...pytorch.stacks import Phase
from ...results.diagnoses import Explanation
from ...results.holders import GRADIENTS, GRAPH, MODEL_ROLES, OPTIMIZER_STATE, PARAMETERS
from ...tracking import own_account
from . import (
    batch,
    graphs,
    growth,
    leftovers,
    library_settings,
    long_graphs,
    messages,
    outside,
    plans,
    request,
    room,
    spill,
    weights,
)
from .evidence import ACTIVATIONS, INPUTS, NATIVE, UNTRACED, Evidence
from .findings import Finding, Proposal, Spilling
from .plans import Plan
from .room import Room

_MOST_REMEDIES = 5


class Verdict:
    """The diagnosis of one failure. `from_message` is what the error's own numbers say."""

    def __init__(
        self, evidence: Evidence, from_message: Explanation, handled: BaseException | None
    ) -> None:
        self._evidence = evidence
        self._from_message = from_message
        self._room = Room(evidence)
        sizes = evidence.failure.sizes
        self._holders = evidence.search.holders(lambda address, _: address in sizes)
        reading = nvml_thread.read(nvml_thread.BRIEF)
        self._gpus = own_account.devices(reading)
        neighbours = own_account.neighbours(evidence.failure.request.device, reading)
        self._outside = outside.held_by_others(evidence, self._gpus, neighbours)
        # The order matters, because each check claims blocks that the later ones then do not see.
        self._unneeded = [
            *leftovers.of_the_handled_error(evidence, handled),
            *leftovers.from_earlier_cells(evidence),
            *leftovers.of_this_run(evidence),
            *library_settings.predictions_of_a_trainer(evidence),
            *growth.in_containers(evidence),
            *long_graphs.find(evidence),
            *growth.in_an_unfinished_list(evidence),
        ]
        self._unneeded.sort(key=lambda finding: -finding.bytes)
        self._graphs = graphs.unneeded(evidence)

    @property
    def blames_the_last_error(self) -> bool:
        if not self._unneeded:
            return False
        largest = self._unneeded[0]
        return largest.is_the_last_error and self._would_suffice([largest])

    def explain(self) -> tuple[Explanation, list[Plan]]:
        evidence = self._evidence
        cause = next(self._causes())
        remedy_plans = []
        for proposal in islice(self._proposals(cause), _MOST_REMEDIES):
            remedy_plans.append(plans.of_proposal(evidence, self._room, proposal))
        if cause.spilling is Spilling.HELPS and outside.freer_gpu(evidence, self._gpus):
            cause = replace(cause, spilling=Spilling.IS_SECOND_BEST)
        remedy_plans = spill.added_to(remedy_plans, evidence, self._room, cause, self._unneeded)
        remedies = [plan.remedy for plan in remedy_plans]
        advice = [*cause.notes, *(remedy.text for remedy in remedies)]
        holders = self._holders.holders
        explanation = replace(
            self._without_own_context(self._from_message),
            summary=messages.summary(cause.headline),
            advice=tuple(advice),
            while_loading=evidence.step.phase is Phase.LOADING,
            split=self._split(),
            remedies=tuple(remedies),
            traceback_holds=sum(holder.bytes for holder in holders if holder._in_traceback),
            holders=holders,
            _findings=tuple(cause.notes),
            _account=self._account(),
        )
        return explanation, remedy_plans

    def _causes(self) -> Iterator[Finding]:
        """Yield the possible causes in order of precedence. Only the first is ever computed."""
        evidence = self._evidence
        stated_cause = self._from_message.cause
        if stated_cause == "card_had_room":
            headline = messages.was_free(evidence.facts["free"])
            advice = self._from_message.advice
            yield Finding(headline, notes=advice, spilling=Spilling.IS_NO_ANSWER)
        if stated_cause == "limit":
            yield outside.limit(evidence)
        if self._would_suffice(self._unneeded) and not self._has_a_larger_graph():
            yield self._worst_unneeded()
        yield from self._graphs
        for finding in self._outside:
            if evidence.least_need <= evidence.capacity + finding.bytes:
                yield replace(finding, spilling=Spilling.IS_SECOND_BEST)
        yield from request.out_of_proportion(evidence)
        if stated_cause == "fragmentation":
            yield from outside.fragmentation(evidence, self._holders)
        too_large = batch.too_large(evidence, self._room.history)
        for data in weights.data_on_the_gpu(evidence):
            yield replace(data, proposals=[*data.proposals, *_first_proposals(too_large)])
        native = evidence.needed[NATIVE]
        if native >= evidence.capacity / 2:
            proposals = [Proposal(native, messages.see_why(evidence.wording))]
            headline = messages.native_code_holds(native)
            yield Finding(headline, [*proposals, *_first_proposals(too_large)])
        yield from weights.do_not_fit(evidence)
        yield from too_large
        if evidence.requested > evidence.capacity:
            proposal = Proposal(evidence.requested // 2, messages.CHECK_THE_SHAPES)
            yield Finding(messages.more_than_the_gpu(evidence.requested), [proposal])
        yield Finding(messages.UNDECIDED, [Proposal(0, messages.see_why(evidence.wording))])

    def _worst_unneeded(self) -> Finding:
        """A large finding that would recur matters more than a larger one that is freed once."""
        for finding in self._unneeded:
            if finding.recurs and finding.bytes >= self._evidence.capacity / 4:
                return finding
        return self._unneeded[0]

    def _would_suffice(self, findings: Sequence[Finding]) -> bool:
        """Whether the step can be expected to fit without these findings' memory."""
        evidence = self._evidence
        saves = _total(findings)
        recurring = []
        for finding in findings:
            if finding.recurs:
                recurring.append(finding.bytes)
        if not saves or evidence.least_need > evidence.capacity:
            return max(recurring, default=0) > evidence.capacity / 2
        if len(recurring) == len(findings) and saves < evidence.capacity / 10:
            return False
        # Part way through a model, the rest of it will want more than the failed request.
        if evidence.step.phase is Phase.BACKWARD:
            return saves >= min(evidence.activations / 4, 3 * evidence.requested)
        if evidence.step.phase is Phase.FORWARD:
            return saves >= evidence.activations / 4
        return True

    def _has_a_larger_graph(self) -> bool:
        return bool(self._graphs) and self._graphs[0].bytes > self._unneeded[0].bytes

    def _proposals(self, cause: Finding) -> Iterator[Proposal]:
        evidence = self._evidence
        others = []
        for finding in self._unneeded:
            if finding is not cause:
                others.append(finding)
        proposals = list(cause.proposals)
        if cause.is_a_graph:
            self._add_no_grad(proposals, cause.bytes)
        if proposals and not proposals[0].is_advice:
            proposals[0] = self._joined(proposals[0], cause, others)
        yield from proposals[:1]
        yield from outside.freer_gpu(evidence, self._gpus)
        yield from proposals[1:]
        if cause.bytes:
            return
        # The cause is a real need, so whatever else frees a good deal is worth a mention.
        for proposal in _first_proposals(others + self._outside):
            if proposal.saves >= evidence.capacity / 10 and proposal not in proposals:
                yield replace(proposal, text=messages.for_more(proposal.saves, proposal.text))

    def _add_no_grad(self, proposals: list[Proposal], saves: int) -> None:
        """`no_grad` comes first, unless the other edit is in this cell or also moves the values."""
        splices = graphs.no_grad(self._evidence)
        if not splices:
            return
        first = proposals[0]
        no_grad = Proposal(saves, messages.USE_NO_GRAD, splices, first.steps)
        running = self._evidence.stack.notebook.running
        is_in_this_cell = {splice.source for splice in first.splices} == {running}
        moves_the_values = any(".cpu()" in splice.text for splice in first.splices)
        if is_in_this_cell or moves_the_values:
            proposals.insert(1, no_grad)
        else:
            proposals.insert(0, no_grad)

    def _joined(self, first: Proposal, cause: Finding, others: Sequence[Finding]) -> Proposal:
        """Add the remedies of the other large findings, and a check that the batch then fits."""
        evidence = self._evidence
        saves = first.saves
        splices = list(first.splices)
        steps = [first.steps]
        text = first.text
        for finding in others:
            if finding.bytes < evidence.capacity / 10 or not finding.proposals:
                continue
            proposal = finding.proposals[0]
            if not proposal.is_advice:
                saves += proposal.saves
                splices += proposal.splices
                steps.append(proposal.steps)
                if proposal.splices:  # The user will see this edit too, and must know its reason.
                    text += f" {proposal.text}"
        joined = replace(first, text=text, saves=saves, splices=splices, steps=room.merged(steps))
        if first.steps_suffice and cause in self._unneeded and evidence.step.model_call:
            return replace(joined, batch=batch.describe(evidence, self._room.history))
        return joined

    def _split(self) -> dict[str, int]:
        needed = self._evidence.needed
        split = {role: needed[role] for role in MODEL_ROLES}
        split["leftovers"] = needed[INPUTS] + _total(self._unneeded)
        split[ACTIVATIONS] = self._evidence.activations + _total(self._graphs)
        return split

    def _account(self) -> tuple[tuple[int, str], ...]:
        """List what was on the GPU, from the largest, and then the request."""
        evidence = self._evidence
        needed = evidence.needed
        rows = [
            (needed[PARAMETERS], messages.WEIGHTS_LABEL),
            (needed[GRADIENTS], messages.GRADIENTS_LABEL),
            (needed[OPTIMIZER_STATE], messages.STATE_LABEL),
            (needed[INPUTS], messages.INPUTS_LABEL),
            (needed[ACTIVATIONS] + needed[GRAPH], messages.ACTIVATIONS_LABEL),
            (needed[NATIVE], messages.NATIVE_LABEL),
            (needed[UNTRACED], messages.UNTRACED_LABEL),
        ]
        for finding in (*self._unneeded, *self._graphs, *self._outside):
            rows.append((finding.bytes, finding.label))
        shown = [(amount, label) for amount, label in rows if amount >= evidence.capacity / 200]
        label = messages.request_label(evidence.stack.innermost_place, evidence.facts.get("free"))
        return (*sorted(shown, reverse=True), (evidence.requested, label))

    def _without_own_context(self, stated: Explanation) -> Explanation:
        """The message alone cannot tell this kernel's CUDA context from another process."""
        if self._outside:
            return stated
        cause = stated.cause
        ruled_out = ["outside_pytorch"]
        if cause == "outside_pytorch":
            cause = "tensors"
            ruled_out.append("tensors")
        also = tuple(other for other in stated.also if other not in ruled_out)
        return replace(stated, cause=cause, also=also)


def _total(findings: Sequence[Finding]) -> int:
    return sum(finding.bytes for finding in findings)


def _first_proposals(findings: Sequence[Finding]) -> list[Proposal]:
    proposals = []
    for finding in findings:
        if finding.proposals:
            proposals.append(finding.proposals[0])
    return proposals
