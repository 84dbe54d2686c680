"""Read the examples of a page of the manual, run them, and compare or record what they show.

Every `python` block is a cell, and a `text` block right after it is its output. An `sh` block runs
only if it has such an output. A comment on the line above a block can change that:

    <!-- example: not run -->          It is a fragment, or belongs in a configuration file.
    <!-- example: in a new kernel -->  The cell before it has ended the kernel.
    <!-- example: offered by fix -->   It must be the cell that the one before it has offered.
    <!-- example: saved as NAME -->    It is a file.
"""

import getpass
import re
import textwrap
from dataclasses import dataclass

from .kernel import UNHURRIED, Kernel, Output
from .machine import Machine, eventually, is_alive

_EXAMPLE = re.compile(
    r"^(?:<!-- example: (?P<note>[^\n]*) -->\n)?"
    r"```(?P<language>python|sh)\n(?P<source>.*?)\n```\n"
    r"(?:\n```text\n(?P<output>.*?)```\n)?",
    re.MULTILINE | re.DOTALL,
)
_WIDTH = 100
_SIZE = r"[+-]?[\d.]+ (?:[KMG]iB|B)"
_VARYING = {
    r"█ allocated ░ reserved.*?(?=On the GPU at the peak)": "CHART OVER TIME ",
    r"\b\d+(\.\d+)? (ms|s|min)\b": "TIME",
    r"\b\d{3,7}(?= +[\d.]+ [MG]iB +orphan)|(?:(?<=process )|(?<=kept by )|(?<=children of )|(?<=kill ))\d+": "PID",
    r"jupyter-gpumem/[^\s`']+": "FILE",
    rf"CPU RAM(: | changed by ){_SIZE}( in this process, {_SIZE} available)?": "RAM",
}


@dataclass
class Example:
    language: str
    source: str
    note: str
    output: str | None
    output_span: tuple[int, int]


def examples_in(page: str) -> list[Example]:
    """Return the blocks that are to be run."""
    examples = []
    for match in _EXAMPLE.finditer(page):
        if match["note"] == "not run" or (match["language"] == "sh" and match["output"] is None):
            continue
        note = match["note"] or ""
        span = match.span("output")
        examples.append(Example(match["language"], match["source"], note, match["output"], span))
    return examples


def masked(output: str) -> str:
    """Return what is compared. Spacing is not, since it follows the width of what varies."""
    text = " ".join(output.split())
    for pattern, stand_in in _VARYING.items():
        text = re.sub(pattern, stand_in, text)
    return text


class Reader:
    """It follows a page from the top, as a person with a new notebook would."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._kernel: Kernel | None = None
        self._offered: str | None = None

    def rewritten(self, page: str) -> str:
        """Return the page, with the real output wherever it shows another."""
        pieces = []
        position = 0
        for example in examples_in(page):
            output = self._for_the_page(self._run(example))
            if example.output is not None and masked(output) != masked(example.output):
                start, end = example.output_span
                pieces += [page[position:start], output]
                position = end
        return "".join([*pieces, page[position:]])

    def _run(self, example: Example) -> str:
        if example.note.startswith("saved as "):
            name = example.note.removeprefix("saved as ")
            (self._machine.folder / name).write_text(example.source + "\n")
            return ""
        if example.language == "sh":
            done = self._machine.run("sh", "-c", example.source)
            assert done.returncode == 0, done.stderr
            return done.stdout + done.stderr
        return self._run_cell(example)

    def _run_cell(self, example: Example) -> str:
        if example.note == "in a new kernel":
            assert self._kernel
            ended = self._kernel.pid
            eventually(lambda: not is_alive(ended))
            self._kernel = None
        elif example.note == "offered by fix":
            assert example.source == self._offered
        else:
            assert not example.note, f"unknown note: {example.note}"

        is_first = self._kernel is None
        if self._kernel is None:
            self._kernel = self._machine.kernel(load=False, torch=False)
        output = self._kernel.run(example.source, check=example.output is None)
        if is_first:
            self._kernel.run(UNHURRIED, silent=True)
        self._offered = output.offered
        return _as_seen(output)

    def _for_the_page(self, output: str) -> str:
        """Put a typical user in place of the test's, and wrap sentences as a notebook does."""
        output = output.replace(self._machine.env["JUPYTER_GPUMEM_DIR"], "~/.cache/jupyter-gpumem")
        output = output.replace(f"{self._machine.folder}/", "")
        output = output.replace(f"  {getpass.getuser()}  ", "  ada   ")
        lines = []
        for line in output.strip("\n").splitlines():
            text = line.strip()
            is_a_row = "  " in text
            if is_a_row or not text:
                lines.append(line.rstrip())
            else:
                indent = line[: line.index(text)]
                lines += textwrap.wrap(
                    line,
                    _WIDTH,
                    subsequent_indent=indent,
                    break_long_words=False,
                    break_on_hyphens=False,
                )
        return "\n".join(lines) + "\n"


def _as_seen(output: Output) -> str:
    """Return a cell's outputs in order, without those that only a slow machine shows."""
    parts = []
    for message in output.messages:
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            text = content["text"]
        elif kind == "error" and content["evalue"]:
            first_sentence = content["evalue"].partition(". ")[0]
            text = f"{content['ename']}: {first_sentence}. …\n\n"
        elif kind in ("display_data", "execute_result"):
            text = content["data"]["text/plain"] + "\n"
        else:
            continue
        is_progress = "display_id" in content.get("transient", {})
        if not is_progress and "is growing by" not in text:
            parts.append(text)
    return "".join(parts)
