"""Blocks that no Python object holds: what they are likely to be, and what frees them."""

from collections.abc import Collection

from ..pytorch import autograd
from ..results.fixes import ENDS_THE_KERNEL, Command, Fix, Wording
from ..results.holders import Reason, Unexplained
from ..tracking.origins import BEFORE_TRACKING
from .advice import WORTH_A_RELEASE
from .snapshot import HeapSnapshot

_DESCRIPTIONS: dict[Reason, str] = {
    "cublas": "cuBLAS workspaces, which PyTorch keeps for each thread that multiplies matrices",
    "autocast": "most likely autocast's cache of weights, since an autocast context is still open",
    "autograd_cycle": "a cycle inside autograd, as backward(create_graph=True) leaves; "
    "torch.autograd.grad() does not",
    "native": "held by C or C++ code, such as an extension, a compiled graph, "
    "or a call that another thread is in the middle of",
    "not_searched": "not found in the time allowed",
}
_BEFORE_GRAPHS_SHOW = "C++ code, or autograd graphs, which PyTorch shows only from 2.10 on: try "


def unexplained_part(
    snapshot: HeapSnapshot,
    reason: Reason,
    device: int,
    blocks: Collection[int],
    origin: int | None,
    wording: Wording,
) -> Unexplained:
    size, description = snapshot.blocks.bytes_of(blocks), _DESCRIPTIONS[reason]
    if reason == "native" and not autograd.reader().shows_saved_tensors:
        description = _BEFORE_GRAPHS_SHOW + wording.mention("detach", "NAME")
    verb, advice = _step(snapshot, reason, size)
    flags = ("--keep",) if verb == "release" else ()
    return Unexplained(
        reason=reason,
        device=device,
        bytes=size,
        origin=None if origin == BEFORE_TRACKING else origin,
        before_tracking=origin == BEFORE_TRACKING,
        description=description,
        fix=wording.code(Fix((Command(verb, flags),))) if verb else "",
        advice=advice,
        _ends_the_kernel=verb == "release",
    )


def _step(snapshot: HeapSnapshot, reason: Reason, size: int) -> tuple[str | None, str]:
    if reason == "not_searched":
        return "why", ""
    if reason == "autocast":
        return "clean", "The cache fills again at the next forward pass, until the context ends."
    if reason == "cublas" and snapshot.why_workspaces_stay:
        return None, f"They stay for now: {snapshot.why_workspaces_stay}."
    if reason == "cublas":
        return "clean", "They are made again when they are needed."
    if size < WORTH_A_RELEASE:
        return None, "It goes with the kernel, and is too little to end that for."
    return "release", f"Nothing frees it but a release, {ENDS_THE_KERNEL}."
