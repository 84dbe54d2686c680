"""What `clean`, `free`, `detach`, `offload` or `compact` did."""

from collections.abc import Iterator

from ..display.document import Document, Text
from ..pytorch import allocator
from ..pytorch.card_names import card_name
from ..results.actions import NO_OBJECT, Left, Parked, Reclaimed, Resumed
from ..results.fixes import Wording
from ..units import MIB, counted, listed, size

_VERBS = {
    "free": ("Deleted", "Would delete"),
    "detach": ("Detached", "Would detach"),
    "offload": ("Moved to the CPU:", "Would move to the CPU:"),
    "compact": ("Compacted", "Would compact"),
}


def reclaimed(result: Reclaimed, wording: Wording) -> Document:
    return Document([*_changes(result), Text(_outcome(result), "strong"), *_rest(result, wording)])


def _changes(result: Reclaimed) -> Iterator[Text]:
    if variables := result._variables:
        done, planned = _VERBS[result.command]
        yield Text(f"{planned if result.dry_run else done} {listed(variables, len(variables))}.")
    if aliases := result._aliases:
        yield Text(f"That changes tensors under {listed(aliases, len(aliases))} too.")
    if hidden := result.dropped[len(variables) + len(aliases) :]:
        yield Text(f"{'Would drop' if result.dry_run else 'Dropped'} {listed(hidden, 8)}.")
    for each in result.left:
        verb = "Would leave" if result.dry_run else "Left"
        yield Text(f"{verb} {size(each.bytes)} of `{each.path}` as it is: {each.reason}.")


def _outcome(result: Reclaimed) -> str:
    if result.freed is None and result.allocated_freed:
        return f"Would free {size(result.allocated_freed)} of tensors, and perhaps a private pool."
    if result.freed is None:
        return "How much that frees cannot be told here."
    card = given_back(result.freed, result.dry_run)
    if (result.allocated_freed or 0) > 0:  # a new block can be rounded up more than the old one
        verb = "Would free" if result.dry_run else "Freed"
        return f"{verb} {size(result.allocated_freed)} of tensors; {card}"
    if result.command == "offload" and result._parked_freed:
        return "That was parked, so it took no GPU memory."
    return f"From PyTorch's cache, {card}" if result.freed else "That frees no GPU memory."


def given_back(freed: int, dry_run: bool) -> str:
    has_spilled = freed > sum(device.total for device in allocator.devices())
    who = "the card, and the RAM that it had spilled into," if has_spilled else "the card"
    return f"{who} {'would get' if dry_run else 'got'} back {size(freed)}."


def _rest(result: Reclaimed, wording: Wording) -> Iterator[Text]:
    if result._names_for_a_retry:
        together = wording.mention("offload", *result._names_for_a_retry)
        yield Text(f"{together} also moves the variables that share those elements.")
    elif result._stays_parked:
        yield Text(
            "What was left stays parked until the GPU has room. Without room, "
            f"{wording.mention('release', '--keep')} can still write it to disk."
        )
    if result.still_held_by:
        names = listed([f"`{each.path}` ({size(each.bytes)})" for each in result.still_held_by])
        yield Text(f"Still held by {names}: {wording.mention('why')} has the fix.")
    if result._pinned_freed >= MIB:
        yield Text(f"The host got back {size(result._pinned_freed)} of pinned RAM.")
    if result._parked_freed and result.command != "offload":
        yield Text(f"{size(result._parked_freed)} that was parked is gone from the host.")
    if result.command == "offload" and result._variables:
        yield Text(f"{wording.mention('resume', *result._variables)} brings it back.", "muted")
    yield from (Text(note, "muted") for note in result._notes)
    if (result.allocated_freed or 0) - (result.freed or 0) > 32 * MIB:
        yield Text("The rest stays as cache, in segments that live tensors pin.", "muted")
    if result.ends_debug:
        yield Text("Without the traceback, `%debug` has nothing to open.", "muted")


_MOST_LEFT = 8
_ALSO_A_CELL = ", and so does a cell that needs it"


def parked(result: Parked, wording: Wording) -> Document:
    blocks = [Text(_parked(result), "strong"), *_left(result.left, result.dry_run)]
    if result._threads:
        names = listed(result._threads)
        blocks.append(Text(f"A thread that uses a parked tensor gets an error, as {names} may."))
    if result.bytes or result._earlier:
        keep = wording.mention("release", "--keep")
        resume = wording.mention("resume")
        back = f"{resume} brings it all back{_ALSO_A_CELL if wording.unit == 'cell' else ''}."
        rest = f"The CUDA context stays on the GPU: {keep} gives that back too."
        blocks.append(Text(f"{back} {rest}", "muted"))
    return Document(blocks)


def _parked(result: Parked) -> str:
    card = given_back(result.freed, result.dry_run)
    if result.bytes:
        place = f"a private file in {result.on_disk}" if result.on_disk else "CPU RAM"
        verb = "Would park" if result.dry_run else "Parked"
        return f"{verb} {size(result.bytes)} of tensors in {place}; {card}"
    state = "There is nothing to park"
    if result._earlier:
        state = f"{size(result._earlier)} is parked already, and there is nothing more to park"
    return f"{state}; {card}" if result.freed else f"{state}."


def resumed(result: Resumed, wording: Wording) -> Document:
    cards = listed([card_name(card) for card in result._cards], 8)
    headline = (
        f"{'Would bring' if result.dry_run else 'Brought'} {size(result.bytes)} back to {cards}."
    )
    if not result.bytes:
        is_elsewhere = result._still_parked or result._still_offloaded
        headline = f"Nothing {'there ' if is_elsewhere else ''}is parked or offloaded."
    blocks = [*_left(result.left, result.dry_run)]
    if result.bytes or not blocks:
        blocks.insert(0, Text(headline, "strong"))
    if result._still_parked:
        blocks.append(Text(f"{size(result._still_parked)} stays parked."))
    if result._still_offloaded and result.bytes:
        name = wording.mention("resume", "NAME")
        blocks.append(
            Text(f"{size(result._still_offloaded)} stays offloaded, until {name}.", "muted")
        )
    return Document(blocks)


def _left(left: tuple[Left, ...], dry_run: bool) -> Iterator[Text]:
    verb = "Would leave" if dry_run else "Left"
    for each in left[:_MOST_LEFT]:
        whose = "that no variable holds" if each.path == NO_OBJECT else f"of `{each.path}`"
        yield Text(f"{verb} {size(each.bytes)} {whose}: {each.reason}.")
    if rest := left[_MOST_LEFT:]:
        amount = size(sum(each.bytes for each in rest))
        yield Text(f"{verb} {amount} in {counted(len(rest), 'more place')}; `--json` has all.")
