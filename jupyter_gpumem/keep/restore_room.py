"""Room on the cards for the variables of a kept file, and which must go without."""

import importlib
from collections.abc import Container
from typing import Any

from ..errors import GpumemError, first_line
from ..move import placing
from ..move.placing import NoRoom
from ..pytorch import runtime
from ..pytorch.card_names import card_name
from ..units import counted
from .archive import Storage, Variable


class CardRoom:
    """A card that is missing or full costs the variables that have a tensor on it."""

    def __init__(
        self, records: list[Storage], wanted: list[Variable], existing: Container[int]
    ) -> None:
        """`existing` has the numbers of the storages that an earlier restore has made."""
        self._records, self._existing = records, existing
        self.wanted = wanted
        self.left_out: dict[str, str] = {}  # each with the reason
        self.storages: dict[int, Any] = {}  # empty ones, by number
        self.shortages: list[str] = []  # of the cards whose parked storages stay on the host

    def take(self, dry_run: bool) -> None:
        for card in sorted({each.card for each in self.needed().values() if each.card is not None}):
            try:
                self._take_on(card, dry_run)
            except GpumemError as error:
                self._leave_out(card, str(error))
            except (ImportError, RuntimeError, AssertionError) as error:
                who = placing.who_has(card) if runtime.started() else ""
                self._leave_out(
                    card, f"{card_name(card)} cannot be used ({first_line(error)}). {who}"
                )

    def needed(self) -> dict[int, Storage]:
        numbers = {number for each in self.wanted for number in each.storages}
        return {n: self._records[n] for n in numbers if n not in self._existing}

    def _take_on(self, card: int, dry_run: bool) -> None:
        count = importlib.import_module("torch").cuda.device_count()
        if card >= count:
            seen = counted(count, "card")
            raise GpumemError(f"it was on cuda:{card}, and this process sees {seen}")
        records = {number: each for number, each in self.needed().items() if each.card == card}
        try:
            self._get(records, card, dry_run)
        except NoRoom as error:
            # What was parked may never have fitted beside the rest.
            self._get(
                {n: each for n, each in records.items() if not each.was_parked}, card, dry_run
            )
            self.shortages.append(str(error))

    def _get(self, records: dict[int, Storage], card: int, dry_run: bool) -> None:
        requests = [(card, each.bytes) for each in records.values()]
        placing.check(requests)
        if not dry_run:
            self.storages.update(zip(records, placing.allocate(requests), strict=True))

    def _leave_out(self, card: int, reason: str) -> None:
        there = {number for number, each in self.needed().items() if each.card == card}
        self.left_out |= {v.name: reason for v in self.wanted if not there.isdisjoint(v.storages)}
        self.wanted = [each for each in self.wanted if each.name not in self.left_out]
