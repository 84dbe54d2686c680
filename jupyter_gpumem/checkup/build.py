"""Whether the installed PyTorch suits the driver, the cards and this package."""

import sys
from collections.abc import Iterator

from ..machine import nvml_thread, torch_build
from ..machine.nvml import Driver, Reading
from ..machine.torch_build import Build
from ..pytorch import runtime
from ..results.accounts import label
from ..results.diagnoses import Finding

_LOST_BEFORE = {
    (2, 10): "`why` cannot name autograd graphs, and what they have saved cannot be moved",
    (2, 12, 1): "`park` leaves sparse and quantised tensors on the GPU",
}


def check(reading: Reading) -> Iterator[Finding]:
    build, driver = torch_build.installed_build(), nvml_thread.driver()
    if build is None:
        yield Finding("warning", f"PyTorch is not installed for {sys.executable}.")
    elif build.xpu:
        yield Finding("warning", f"{runtime.missing()}. `explain` still reads its errors.")
    elif build.hip:
        yield Finding("ok", f"PyTorch {build.version} is a ROCm build.")
        yield from _age(build)
    elif build.cuda:
        if driver:
            yield _against_the_driver(build, driver)
        yield from _against_the_cards(build, reading)
        yield from _age(build)
    else:
        yield Finding(
            "error" if driver else "warning",
            f"PyTorch {build.version} is a CPU build: install a CUDA build to use a GPU.",
        )


def _against_the_driver(build: Build, driver: Driver) -> Finding:
    needed, (major, minor) = (build.cuda or "").partition(".")[0], driver.cuda
    facts = (
        f"PyTorch {build.version} is built for CUDA {build.cuda}, "
        f"and driver {driver.version} runs up to CUDA {major}.{minor}."
    )
    if needed.isdigit() and int(needed) > major:
        advice = f"The driver is too old: update it, or install a CUDA {major} build."
        return Finding("error", f"{facts} {advice}")
    return Finding("ok", facts)


def _against_the_cards(build: Build, reading: Reading) -> Iterator[Finding]:
    built_for = torch_build.architectures()
    known = sorted({*built_for.compiled, *built_for.ptx})
    gpus = {card.number: card for card in reading.cards}.values()
    failing = [c for c in gpus if known and c.capability and not built_for.serve(c.capability)]
    for card in failing:
        capability = card.capability or (0, 0)
        yield Finding(
            "error" if len(failing) == len(gpus) else "warning",
            f"PyTorch {build.version} cannot run on {label(card.number)} ({card.name}): that has "
            f"compute capability {_dotted(capability)}, and this build has kernels for "
            f"{', '.join(map(_dotted, known))}. Install a build for "
            f"{'an older' if capability < known[-1] else 'a newer'} CUDA, from pytorch.org.",
        )


def _age(build: Build) -> Iterator[Finding]:
    lost = [
        f"before {_dotted(release)}, {what}"
        for release, what in _LOST_BEFORE.items()
        if build.is_before(release)
    ]
    if build.is_before(torch_build.OLDEST):
        yield Finding(
            "error",
            f"PyTorch {build.version} is too old: {_dotted(torch_build.OLDEST)} is the first that "
            f"is supported. Cells' figures need only its counters, but any other command may "
            f"fail; {'; '.join(lost)}.",
        )
    elif lost:
        yield Finding("ok", f"PyTorch {build.version} is supported, but {'; '.join(lost)}.")


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
