"""Which PyTorch is installed, from the text of its files. Importing it would take seconds."""

import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

OLDEST = (2, 7)


class Build(NamedTuple):
    version: str
    cuda: str | None = None
    hip: str | None = None
    xpu: str | None = None

    def is_before(self, release: tuple[int, ...]) -> bool:
        found = re.match(r"\d+(\.\d+)+", self.version)
        return bool(found and tuple(map(int, found[0].split("."))) < release)


class Architectures(NamedTuple):
    """The compute capabilities that a build has kernels for, as `get_arch_list()` gives them."""

    compiled: list[tuple[int, int]]  # each serves the later ones of its major version
    ptx: list[tuple[int, int]]  # the driver compiles these for any later card

    def serve(self, card: tuple[int, int]) -> bool:
        has_binary = any(each[0] == card[0] and each <= card for each in self.compiled)
        return has_binary or any(each <= card for each in self.ptx)


def _text_of(path: str) -> str | None:
    """None without PyTorch, and empty if it lacks this file."""
    try:
        spec = importlib.util.find_spec("torch")
    except (ImportError, ValueError):
        return None
    if spec is None or spec.origin is None:
        return None
    try:
        return (Path(spec.origin).parent / path).read_text(encoding="utf-8")
    except OSError:
        return ""


def installed_build() -> Build | None:
    text = _text_of("version.py")
    if not text:
        return None if text is None else Build("unknown", cuda="unknown")
    values = dict(re.findall(r"^(\w+)[^=\n]*= *['\"]([^'\"]+)", text, re.MULTILINE))
    return Build(values.get("__version__", "unknown"), *map(values.get, ("cuda", "hip", "xpu")))


def architectures() -> Architectures:
    """Both lists are empty where the build does not say."""
    flags = _text_of("include/ATen/cuda/CUDAConfig.h") or ""

    def of_kind(kind: str) -> list[tuple[int, int]]:
        return sorted({divmod(int(n), 10) for n in re.findall(rf"code={kind}_(\d+)", flags)})

    return Architectures(of_kind("sm"), of_kind("compute"))
