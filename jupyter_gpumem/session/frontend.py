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
        """Return the Python code of each cell that has been run, by its count."""

    def typed_cells(self) -> Sequence[str]:
        """Return the same cells as the user typed them, with their magics."""

    def offer_cell(self, source: str) -> None:
        """Put a new cell into the notebook, and do not run it."""

    def identity(self) -> Identity:
        """Return the names by which the next process finds the variables that this one keeps."""

    def show(self, result: object, as_json: bool = False) -> None:
        """Put a result before the user. The sampler's thread may call this."""

    def as_text(self, result: object) -> str:
        """Return the text that `show` would display."""

    def show_progress(self, line: str) -> None:
        """Tell the user how far a slow command has got."""

    def note_change(self) -> None:
        """Take note that the session's figures have changed."""

    def end_process(self) -> None:
        """Carry out a release. This does not return."""
