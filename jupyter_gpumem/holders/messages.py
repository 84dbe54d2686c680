"""Word the report of `why`, the advice that comes with each fix, and the table in warnings."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from ..display.document import Block, Document, Entry, Table, Text, cell_name
from ..pytorch.card_names import card_name
from ..results.fixes import ENDS_THE_KERNEL, Command, Fix, Wording
from ..results.holders import (
    Content,
    Holder,
    Holders,
    ParkedHolder,
    Reason,
    Unexplained,
    Unreleasable,
)
from ..units import MIB, counted, listed, size

_MOST_HOLDERS = 12
_MOST_OTHER_VALUES = 4

_Sized = TypeVar("_Sized", bound=Holder | ParkedHolder | Unexplained | Unreleasable)

# These say what a fix does.
CLEAN = "None of your variables holds this memory."
DETACH = (
    "This keeps the values and drops their autograd graphs, so backward() no longer reaches "
    "through them. Next time, store .item() or .detach(), and evaluate under torch.no_grad()."
)
COMPACT = "This copies the values to smaller tensors, and drops any autograd graphs."
OFFLOAD = "This moves the values to CPU RAM, and drops any autograd graphs."
MAY_BE_HELD_UNSEEN = "Something that Python cannot see may hold this memory too."

# These say what to do where there is no fix.
DROP_EVERY_REFERENCE = "No single command frees this memory. Delete every reference to it."
HELD_BY_C_CODE = "C code keeps it, probably for a registered callback. Unregister the callback."

# These are about memory that no Python object holds.
UNEXPLAINED: dict[Reason, str] = {
    "cublas": "cuBLAS workspaces, which PyTorch keeps for matrix multiplication",
    "autocast": "probably autocast's copies of weights, because an autocast context is still open",
    "autograd_cycle": "a reference cycle inside autograd, which backward(create_graph=True) "
    "leaves and torch.autograd.grad() does not",
    "native": "memory that C or C++ code holds, such as an extension, a compiled graph "
    "or a call that is running in another thread",
    "not_searched": "memory that the search had no time to trace",
}
AUTOCAST_REFILLS = "The next forward pass makes the copies again, until the context ends."
WORKSPACES_RETURN = "PyTorch allocates them again when it needs them."
TOO_LITTLE_FOR_A_RELEASE = "Only a restart frees this memory, and it is too little to be worth one."
ONLY_A_RELEASE = (
    "Only a restart frees this memory. The command saves your variables and ends the kernel."
)

# These are about unused memory that `empty_cache()` cannot release.
UNOWNED_POOL = "in a private pool whose CUDA graph or MemPool was deleted or exists only in C++"
UNOWNED_POOL_ADVICE = "A part of the pool that has a live tensor stays until that tensor is freed."
COMPILED_POOL = "in the private pool of torch.compile's CUDA graphs"
COMPILED_POOL_ADVICE = "Each compiled model will be compiled again at its next call."
POOL_OF_A_LIBRARY = (
    "The pool is freed with its owner. Either a library holds the owner, or gc.collect() frees it."
)
CAPTURE_AGAIN = "You must capture the graph again before you can replay it."


def deletes(names: Sequence[str], other_values: Sequence[str] = ()) -> str:
    sentence = f"This deletes {listed(_quoted(names), len(names))}"
    if other_values:
        return f"{sentence}, including {listed(_quoted(other_values), _MOST_OTHER_VALUES)}."
    return f"{sentence}."


def or_free(names: Sequence[str], other_values: Sequence[str], wording: Wording) -> str:
    advice = f"If you no longer need the values, run {wording.mention('free', *names)} instead."
    if other_values:
        advice += f" That also deletes {listed(_quoted(other_values), _MOST_OTHER_VALUES)}."
    return advice


def discards(paths: Sequence[str]) -> str:
    return f"This discards what is stored in {listed(_quoted(paths))}."


def drops(labels: Sequence[str], ends_debug: bool) -> str:
    if ends_debug:
        return f"The fix drops {listed(labels)}, so %debug cannot inspect that error afterwards."
    return f"The fix drops {listed(labels)}."


def read_by_a_cuda_graph(variable: str, wording: Wording) -> str:
    return (
        "This cannot be moved, because a live CUDA graph may read it. Delete the graph first, or "
        "run `torch.compiler.reset()` for a compiled model. If no graph reads it, run "
        f"{wording.mention('free', variable)}."
    )


def held_by_a_thread(label: str) -> str:
    return f"A running function uses it ({label}). Let that function return."


def held_by_a_library(module: str | None) -> str:
    return f"{module} keeps it. Look there for a function that clears or resets it."


def or_release(wording: Wording) -> str:
    release = wording.mention("release", "--keep")
    return f"If you cannot, run {release}, {ENDS_THE_KERNEL}."


def native_or_graphs(wording: Wording) -> str:
    return (
        "memory that C++ code or an autograd graph holds (PyTorch shows graphs only from 2.10 on, "
        f"so try {wording.mention('detach', 'NAME')})"
    )


def workspaces_stay(reason: str) -> str:
    return f"They cannot be freed now, because {reason}."


def pool_of(is_cuda_graph: bool, owners: Sequence[str]) -> str:
    kind = "CUDA graph" if is_cuda_graph else "MemPool"
    if owners:
        return f"in the private pool of the {kind} {listed(_quoted(owners))}"
    return f"in the private pool of a {kind} that none of your variables holds"


def drop_references_to(paths: Sequence[str]) -> str:
    return f"Delete every reference to {listed(_quoted(paths))}."


def fragmentation(paths: Sequence[str], workspace: str | None) -> str:
    names = _quoted(paths)
    if workspace:
        names.append(workspace)
    if names:
        return f"lost to fragmentation, in large segments that it shares with {listed(names)}"
    return "lost to fragmentation, in the gaps between live tensors"


def fragmentation_advice(setting: str | None) -> str:
    advice = "PyTorch can still use this memory for tensors that fit."
    if setting:
        advice += f" To prevent fragmentation, set {setting} before CUDA starts."
    return advice


def no_such_variable(name: str, similar: Sequence[str]) -> str:
    message = f"There is no variable named {name!r}."
    if similar:
        message += f" Did you mean {similar[0]}?"
    return message


def not_a_path(text: str) -> str:
    return f"{text!r} is neither a variable nor a path such as runs['a'].model."


def no_such_member(owner: str, step: str) -> str:
    message = f"{owner} has no {step}."
    if step.startswith("."):
        message += " A path can name a stored attribute, but not a computed property."
    return message


def bad_key(step: str) -> str:
    return f"In {step}, the key must be a number, a string in quotes, or *."


def no_match(path: str) -> str:
    return f"Nothing that matches {path} holds GPU memory."


def holder_table(holders: Sequence[Holder | Unexplained], wording: Wording | None) -> Table:
    """Give each holder one row. Without a `wording`, the holders' fixes are left out."""
    has_several_gpus = len(_by_gpu(holders)) > 1
    rows = []
    for holder in holders:
        origin = cell_name(holder.origin, holder.before_tracking)
        if has_several_gpus:
            origin = f"{card_name(holder.device)}  {origin}".strip()
        if isinstance(holder, Unexplained):
            what = holder.description
            if holder._ends_the_kernel:
                what += " (the fix ends the kernel)"
            rows.append((size(holder.bytes), what, origin, holder.fix))
        else:
            what = f"{holder.path}: {_description(holder)}"
            if holder.deleted:
                what += f"; you deleted {holder.deleted}, but this still refers to it"
            rows.append((_size(holder), what, origin, _one_line_fix(holder, wording)))
    return Table(("number", "text", "text", "code"), rows)


def _one_line_fix(holder: Holder, wording: Wording | None) -> str:
    """A longer fix does not fit in a table, so the user is sent to `why` for it."""
    if wording is None:
        return ""
    if holder._fix and holder._fix.is_one_line:
        return wording.code(holder._fix)
    return wording.code(Fix((Command("why"),)))


def why(result: Holders, wording: Wording) -> Document:
    blocks = list(_on_the_gpus(result, wording))
    for state, holders in (("parked", result.parked), ("spilled into CPU RAM", result.spilled)):
        for device, of_this_gpu in _by_gpu(holders).items():
            blocks += _off_the_gpu(device, state, of_this_gpu, wording)
    return Document(blocks)


def _on_the_gpus(result: Holders, wording: Wording) -> Iterator[Block]:
    if result._name and not result.holders:
        yield Text(f"`{result._name}` holds no GPU memory.")
        return
    entries: list[Holder | Unexplained | Unreleasable] = [*result.holders, *result.unreleasable]
    if not result._name:
        entries += result.unexplained_parts
    if not entries:
        rest = f"Run {wording.mention('')} to see what else is on the GPU."
        yield Text(f"PyTorch has no GPU memory allocated. {rest}")
    for device, on_this_gpu in _by_gpu(entries).items():
        yield from _on_one_gpu(device, on_this_gpu, result._name)


def _on_one_gpu(
    device: int, entries: list[Holder | Unexplained | Unreleasable], name: str | None
) -> Iterator[Block]:
    holders = [entry for entry in entries if isinstance(entry, Holder)]
    unexplained = [entry for entry in entries if isinstance(entry, Unexplained)]
    unreleasable = [entry for entry in entries if isinstance(entry, Unreleasable)]
    allocated = _total(holders) + _total(unexplained)

    if name:
        headline = f"`{name}` holds {size(allocated)} on {card_name(device)}."
    else:
        headline = f"PyTorch has {size(allocated)} allocated on {card_name(device)}."
    if unreleasable:
        headline += f" Another {size(_total(unreleasable))} is unused but cannot be released."
    yield Text(headline, "strong")

    least = min(MIB, allocated // 100)
    large = [holder for holder in holders[:_MOST_HOLDERS] if holder.bytes >= least] or holders[:1]
    for holder in large:
        yield from _holder_in_full(holder)
    small = holders[len(large) :]
    if small:
        paths = [holder.path for holder in small]
        yield Text(f"{_in_smaller_places(small)}: {listed(_quoted(paths))}.", "muted", spaced=True)

    for part in unexplained:
        origin = cell_name(part.origin, part.before_tracking)
        yield Entry(size(part.bytes), "", part.description, origin)
        yield from _fix(part.fix, "", part.advice)
    for unused in unreleasable:
        yield Entry(size(unused.bytes), "", f"unused and {unused.description}")
        yield from _fix(unused.fix, "", unused.advice)


def _holder_in_full(holder: Holder) -> Iterator[Block]:
    origin = cell_name(holder.origin, holder.before_tracking)
    yield Entry(_size(holder), holder.path, _description(holder), origin)
    if holder.deleted:
        deleted = f"You deleted `{holder.deleted}`, but `{holder.path}` still refers to it."
        yield Text(deleted, indented=True)
    paths = [content.path for content in holder.contents]
    if paths and paths != [holder.path]:
        yield _table_of_paths(holder.contents)
    outcome = "frees an unknown amount"
    if holder.frees is not None:
        outcome = f"frees {size(holder.frees)}"
    yield from _fix(holder.fix, outcome, holder.advice)


def _off_the_gpu(
    device: int, state: str, holders: list[ParkedHolder], wording: Wording
) -> Iterator[Block]:
    headline = f"{size(_total(holders))} from {card_name(device)} is {state}."
    yield Text(f"{headline} Run {wording.mention('resume')} to bring it back.", "strong")
    yield _table_of_paths(holders[:_MOST_HOLDERS])
    if len(holders) > _MOST_HOLDERS:
        yield Text(f"{_in_smaller_places(holders[_MOST_HOLDERS:])}.", "muted")


def _fix(code: str | None, outcome: str, advice: str) -> Iterator[Block]:
    if code:
        *first_lines, last_line = code.split("\n")
        rows = [(line, "") for line in first_lines]
        yield Table(("code", "text"), [*rows, (last_line, outcome)])
    if advice:
        yield Text(advice, "muted", indented=True)


def _table_of_paths(entries: Sequence[Content | ParkedHolder]) -> Table:
    rows = [(size(entry.bytes), entry.path, entry.description) for entry in entries]
    return Table(("number", "code", "text"), rows)


def _by_gpu(entries: Sequence[_Sized]) -> dict[int, list[_Sized]]:
    groups: dict[int, list[_Sized]] = {}
    for entry in entries:
        groups.setdefault(entry.device, []).append(entry)
    return dict(sorted(groups.items()))


def _in_smaller_places(holders: Sequence[Holder | ParkedHolder]) -> str:
    return f"Another {size(_total(holders))} is in {counted(len(holders), 'smaller object')}"


def _total(entries: Sequence[Holder | ParkedHolder | Unexplained | Unreleasable]) -> int:
    return sum(entry.bytes for entry in entries)


def _size(holder: Holder) -> str:
    if holder._at_least:
        return f"at least {size(holder.bytes)}"
    return size(holder.bytes)


def _description(holder: Holder) -> str:
    if holder.shared_with:
        return f"{holder.description}; shared with {listed(holder.shared_with)}"
    return holder.description


def _quoted(names: Sequence[str]) -> list[str]:
    return [f"`{name}`" for name in names]
