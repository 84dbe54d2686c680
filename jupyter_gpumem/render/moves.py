"""What `park` and `resume` did."""

from collections.abc import Iterator

from ..pytorch.card_names import card_name
from ..results.actions import NO_OBJECT, Left, Parked, Resumed
from ..results.fixes import Wording
from ..units import counted, listed, size
from .document import Document, Text
from .reclaimed import given_back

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
