"""What the warnings say. Every kernel imports this, so the display is imported only when needed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..interpreter.collector import first_use
from ..pytorch.cache_calls import CacheCalls
from ..pytorch.card_names import card_name
from ..pytorch.parallel import Replication
from ..results.accounts import DeviceAccount
from ..results.cells import CellDevice
from ..results.diagnoses import Alert
from ..results.fixes import ENDS_THE_KERNEL, Wording
from ..results.holders import Holder, Unreleasable
from ..units import duration, listed, size
from .floors import Trend

if TYPE_CHECKING:
    from ..display.document import Document


def alert(warning: Alert, wording: Wording) -> "Document":
    with first_use():
        from ..display.document import Block, Document, Text
        from ..holders.messages import holder_table

    blocks: list[Block] = [Text(warning.headline, "strong")]
    if warning.holders:
        blocks.append(holder_table(warning.holders, wording))
    for note in warning.notes:
        blocks.append(Text(note, indented=True))
    return Document(blocks, is_warning=True)


def see_why(wording: Wording) -> str:
    return f"{wording.mention('why')} lists everything that holds GPU memory."


# These are about `empty_cache()`.


def still_held(calls: CacheCalls, reserved: dict[str, int], deleted: Sequence[Holder]) -> str:
    """`reserved` has the bytes on each GPU, under the GPU's name."""
    if deleted and not calls.did_little:
        return f"{_outcome(calls)}. {_still_referred_to(deleted)}"
    amounts = [f"{size(amount)} on {gpu}" for gpu, amount in reserved.items() if amount]
    headline = f"{_outcome(calls)}: {listed(amounts, 4) or size(calls.left)} is still held."
    if deleted:
        return f"{headline} {_still_referred_to(deleted)}"
    return headline


def _outcome(calls: CacheCalls) -> str:
    subject = "empty_cache()"
    if calls.count != 1:
        subject = f"{calls.count:,} calls to empty_cache()"
    if not calls.freed:
        return f"{subject} freed nothing"
    if calls.did_little:
        return f"{subject} freed only {size(calls.freed)}"
    return f"{subject} freed {size(calls.freed)}"


def _still_referred_to(deleted: Sequence[Holder]) -> str:
    names = list(dict.fromkeys(f"`{holder.deleted}`" for holder in deleted))
    paths = list(dict.fromkeys(f"`{holder.path}`" for holder in deleted))
    verb = "refers" if len(paths) == 1 else "refer"
    return f"You deleted {listed(names)}, but {listed(paths)} still {verb} to the same tensors."


def holders_unknown(reason: str) -> str:
    return f"Your tensors hold that memory. They cannot be named, because {reason}."


def unreleasable(cache: Unreleasable, wording: Wording) -> str:
    next_step = cache.advice
    if cache._fix:
        next_step = f"To free it, run {wording.in_a_sentence(cache._fix)}."
    return f"{size(cache.bytes)} is {cache.description}. {next_step}"


def freed_after_the_call(amount: int, wording: Wording) -> str:
    return (
        f"{size(amount)} was still in use during the call, and is unused now. "
        f"Run {wording.mention('clean')} to release it."
    )


def only_the_context(calls: CacheCalls, context_size: int | None) -> str:
    headline = f"{_outcome(calls)}: no tensors are left, only the CUDA context"
    if context_size is None:
        return f"{headline}."
    return f"{headline} ({size(context_size)})."


def how_to_free_the_context(wording: Wording) -> str:
    return (
        "The context stays until the process ends. "
        f"To free it, run {wording.mention('release', '--keep')}, {ENDS_THE_KERNEL}."
    )


# These are about growth.

EMPTY_CACHE_CANNOT_HELP = "empty_cache() cannot help, because tensors are using this memory."
WHAT_GREW = "This is what grew:"


def growing(index: int, trend: Trend, room: int) -> str:
    return (
        f"Memory on {card_name(index)} is growing by {size(trend.rate)}/s "
        f"(+{size(trend.rise)} in {duration(trend.seconds)}). "
        f"At this rate, the GPU will be full in {duration(room / trend.rate)}."
    )


def how_to_see_what_grows(unit: str) -> str:
    return f"Interrupt the {unit} to see which variable is growing."


def kept_growing(count: int | None) -> str:
    where = f" in In[{count}]" if count else ""
    return f"Memory kept growing{where}. Check the list of what holds memory now."


def growth_was_freed(subject: str) -> str:
    return f"The memory that was growing had been freed by the end of the {subject}."


def growing_with_each_run(device: CellDevice, runs: int) -> str:
    return (
        f"Memory on {card_name(device.index)} is growing with each run of this cell. "
        f"It has grown {runs} times in a row, this time by {size(device.allocated_delta)}."
    )


# These are about DataParallel.


def uneven_peaks(devices: Sequence[CellDevice]) -> str:
    peaks = [f"{size(device.peak)} on {card_name(device.index)}" for device in devices]
    return f"DataParallel uses the most memory on its first GPU. The peaks were {listed(peaks, 8)}."


def trainer_chose_data_parallel(wording: Wording) -> str:
    return (
        "Trainer uses DataParallel whenever it sees several GPUs. "
        f"To use one GPU, restart and run {wording.mention('pick')} first. "
        "To use them all evenly, start a script with `torchrun`."
    )


def use_a_smaller_share(share: float, new_peak: float) -> str:
    return (
        f"Use `jupyter_gpumem.BalancedDataParallel(model, first_share={share:.2f})` to lower the "
        f"highest peak to about {size(new_peak)}."
    )


def a_smaller_share_cannot_help(replication: Replication) -> str:
    return (
        "Compute the loss inside `forward`, or use DistributedDataParallel. "
        "Giving the first GPU fewer samples would not help, because it collects all the outputs "
        f"({size(replication.gathered)}) and trains the weights ({size(replication.weights)})."
    )


def stray_on_gpu_zero(gpu: DeviceAccount) -> str:
    held = "memory"
    if gpu.overhead is not None:
        held = size(gpu.overhead + (gpu.allocated or 0))
    return (
        f"You left {card_name(0)} out of DataParallel, but this process still holds {held} on it. "
        f"Its free memory is {size(gpu.free)}."
    )


def gpu_zero_is_crowded(gpu: DeviceAccount, held_by_others: int) -> str:
    return (
        f"DataParallel uses {card_name(0)}, although other processes hold {size(held_by_others)} "
        f"of its {size(gpu.total)}. Only {size(gpu.free)} is free."
    )


def how_to_avoid_gpu_zero(gpu_count: int, wording: Wording) -> str:
    return (
        f"To stay off that GPU, restart and run {wording.mention('pick', gpu_count)} first, "
        "or set CUDA_VISIBLE_DEVICES."
    )
