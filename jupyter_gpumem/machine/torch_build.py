"""Tell which PyTorch is installed from the text of its files, since importing it takes seconds."""

import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

OLDEST = (2, 7)

Capability = tuple[int, int]


class Build(NamedTuple):
    """PyTorch's version, and the version of the GPU platform that it was built for."""

    version: str
    cuda: str | None = None
    hip: str | None = None
    xpu: str | None = None

    def is_before(self, release: tuple[int, ...]) -> bool:
        dotted = re.match(r"\d+(\.\d+)+", self.version)
        if dotted is None:
            return False
        return tuple(int(number) for number in dotted[0].split(".")) < release


class Architectures(NamedTuple):
    """The compute capabilities that a build has kernels for, as `get_arch_list()` gives them."""

    compiled: list[Capability]  # Each also runs on later GPUs of the same major version.
    ptx: list[Capability]  # The driver can compile each of these for any later GPU.

    def serve(self, capability: Capability) -> bool:
        """Whether the build can run on a GPU with this compute capability."""
        for built_for in self.compiled:
            if built_for[0] == capability[0] and built_for <= capability:
                return True
        return any(built_for <= capability for built_for in self.ptx)


def installed_build() -> Build | None:
    """Return None if PyTorch is not installed."""
    folder = _package_folder()
    if folder is None:
        return None
    text = _read(folder / "version.py")
    if not text:
        return Build("unknown", cuda="unknown")
    # The lines look like `cuda: Optional[str] = '12.6'`.
    values = dict(re.findall(r"^(\w+)[^=\n]*= *['\"]([^'\"]+)", text, re.MULTILINE))
    version = values.get("__version__", "unknown")
    return Build(version, values.get("cuda"), values.get("hip"), values.get("xpu"))


def architectures() -> Architectures:
    """Read the build's compiler flags. Both lists are empty if the build does not record them."""
    folder = _package_folder()
    if folder is None:
        return Architectures([], [])
    flags = _read(folder / "include/ATen/cuda/CUDAConfig.h")
    return Architectures(_capabilities(flags, "sm"), _capabilities(flags, "compute"))


def _capabilities(flags: str, kind: str) -> list[Capability]:
    """Turn each flag such as `code=sm_86` into a capability such as (8, 6)."""
    numbers = re.findall(rf"code={kind}_(\d+)", flags)
    return sorted({divmod(int(number), 10) for number in numbers})


def _package_folder() -> Path | None:
    try:
        spec = importlib.util.find_spec("torch")
    except (ImportError, ValueError):
        return None
    if spec is None or spec.origin is None:
        return None
    return Path(spec.origin).parent


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError:
        return ""
