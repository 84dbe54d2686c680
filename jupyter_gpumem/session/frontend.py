"""What a session needs from the place where it runs."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from ..holders.roots import RootProvider
from ..keep.files import Identity
from ..results.fixes import Wording


class Detail(NamedTuple):
    """What the user wants of a watched span, beyond its peak."""

    lines: bool = False
    layers: bool = False


class Settings(Protocol):
    """What the user wants to see."""

    footers: bool
    warnings: bool
    history_length: int


class Frontend(Protocol):
    """A notebook, a shell or a script."""

    @property
    def roots(self) -> RootProvider: ...

    @property
    def wording(self) -> Wording: ...

    @property
    def settings(self) -> Settings: ...

    def cells(self) -> Sequence[str]:
        """The code of each cell that has been run, by its count."""

    def typed_cells(self) -> Sequence[str]:
        """The same, as the user typed them."""

    def offer_cell(self, source: str) -> None:
        """Put a new cell into the notebook, and do not run it."""

    def identity(self) -> Identity:
        """By which the next process finds the variables that this one keeps."""

    def show(self, result: object, as_json: bool = False) -> None:
        """Put a result before the user. The sampler's thread may call this."""

    def as_text(self, result: object) -> str:
        """What `show` would say."""

    def show_progress(self, line: str) -> None:
        """Work that the user asked for is taking long."""

    def note_change(self) -> None:
        """The session's figures have moved."""

    def end_process(self) -> None:
        """Carry out a release. This does not return."""
