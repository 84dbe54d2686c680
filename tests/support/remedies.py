"""Follow the first remedy for an out-of-memory error as it is worded, and run the cell again."""

import ast
import re
import textwrap

from .leaks import load

CASES = load("out_of_memory.toml")
LIBRARY_SETTINGS = {"HF_HUB_DISABLE_PROGRESS_BARS": 1, "USE_HUB_KERNELS": 0}

_PLACE = r"line (?P<line>\d+) of In\[(?P<cell>\d+)\]"


def _indent_of(line):
    return line[: len(line) - len(line.lstrip())]


def _change(lines, at, found):
    lines[at] = _indent_of(lines[at]) + found["code"]


def _put_before(lines, at, found):
    lines.insert(at, _indent_of(lines[at]) + found["code"])


def _put_under(lines, at, found):
    tree = ast.parse("\n".join(lines))
    end = max(
        n.end_lineno for n in ast.walk(tree) if isinstance(n, ast.stmt) and n.lineno == at + 1
    )
    inside = [f"    {line}" for line in lines[at:end]]
    lines[at:end] = [_indent_of(lines[at]) + found["code"], *inside]


_EDITS = {
    rf"Change {_PLACE} to `(?P<code>[^`]+)`": _change,
    rf"Put `(?P<code>[^`]+)` before {_PLACE}": _put_before,
    rf"Put the statement on {_PLACE} under `(?P<code>[^`]+)`": _put_under,
}


class Notebook:
    """A case's cells, each with the count of its last run."""

    def __init__(self, kernel, case):
        self.kernel, self.case = kernel, case
        self.cells = [textwrap.dedent(cell).strip("\n") for cell in case["cells"]]
        self.counts = {}

    def run(self, start=0):
        for position in range(start, len(self.cells)):
            output = self.kernel.run(self.cells[position], check=False)
            self.counts[output.count] = position
        return output

    def follow(self, remedy):
        """The output of the last cell, once the remedy has been carried out."""
        last = len(self.cells) - 1
        if remedy["code"]:
            self.kernel.run(remedy["code"])
            return self.run(last)
        first_run, _, text = remedy["text"].partition(" Then ")
        text = text[0].upper() + text[1:]
        self.kernel.run("\n".join(re.findall(r"`([^`]+)`", first_run)))
        output = self.run(self._edit(text))
        if output.status == "error" and re.match(r"Halve .* until it runs", text):
            again = self.kernel.json("explain")["remedies"][0]
            return self.follow(again) if " Then halve " in again["text"] else output
        return output

    def _edit(self, text):
        """Returns the position of the first cell that has changed."""
        for pattern, edit in _EDITS.items():
            if found := re.match(pattern, text):
                position = self.counts[int(found["cell"])]
                lines = self.cells[position].split("\n")
                edit(lines, int(found["line"]) - 1, found)
                self.cells[position] = "\n".join(lines)
                return position
        if found := re.match(r"Set `([^`]+)` in `(\w+)`", text):
            return self._substitute(rf"\b({found[2]}\(.*?)\)$", rf"\1, {found[1]})")
        if found := re.match(r"Halve [^`]*`(\w+)`.*?now ([\d,]+?),? until", text):
            now = int(found[2].replace(",", ""))
            return self._substitute(rf"\b{found[1]}={now}\b", f"{found[1]}={now // 2}")
        return min(self._substitute(re.escape(old), new) for old, new in self.case["by_hand"])

    def _substitute(self, pattern, new):
        for position, cell in reversed(list(enumerate(self.cells))):
            self.cells[position], changes = re.subn(pattern, new, cell, count=1, flags=re.M)
            if changes:
                return position
        raise AssertionError(f"the notebook has no {pattern}")


def play(kernel, case):
    """What was shown under the failed cell, the first remedy, and the output after following it."""
    notebook = Notebook(kernel, case)
    failed = notebook.run()
    assert "OutOfMemoryError" in failed.error + failed.stdout, failed.error or "it did not fail"
    remedy = kernel.json("explain")["remedies"][0]
    return failed.text, remedy, notebook.follow(remedy)
