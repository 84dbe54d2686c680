"""Count the weights that a framework has taken off the card since the failure."""

import bisect
from collections import Counter

from ...pytorch import models, tensors
from ...results.holders import GRADIENTS, GRAPH, OPTIMIZER_STATE, PARAMETERS
from ...units import MIB
from . import step as steps
from .ledger import Ledger
from .stack import Stack
from .step import Step


def claim_moved(ledger: Ledger, stack: Stack, step: Step) -> Counter[str]:
    """Their bytes by role. Each tensor that is now on the CPU takes a block of its size."""
    found: Counter[str] = Counter()
    if not steps.has_torn_down(stack):
        return found
    reader, sizes = tensors.reader(), ledger.unclaimed
    weights = models.weights(steps.models_in_use(stack, step.phase))
    by_role = {
        PARAMETERS: weights,
        GRADIENTS: [each for each in map(reader.grad, weights) if each is not None],
        OPTIMIZER_STATE: [
            t for each in steps.optimizers(stack) for t in models.state_tensors(each)
        ],
    }
    # A graph that has saved a weight still has its old block.
    blocks = sorted(ledger.gone | ledger.with_role(sizes, GRAPH), key=sizes.__getitem__)
    for role, members in by_role.items():
        for tensor in members:
            size = reader.visible_bytes(tensor)
            position = bisect.bisect_left(blocks, size, key=sizes.__getitem__)
            # A block is up to 1 MiB larger than its tensor.
            has_block = position < len(blocks) and sizes[blocks[position]] <= size + MIB
            if has_block and reader.card(tensor) is None:
                found[role] += sizes.pop(blocks.pop(position))
    return found
