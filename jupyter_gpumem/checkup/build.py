"""Check that the installed PyTorch suits the driver, the GPUs and this package."""

from collections.abc import Iterator

from ..machine import nvml_thread, torch_build
from ..machine.nvml import Driver, Reading
from ..machine.torch_build import Build
from ..pytorch import runtime
from ..results.diagnoses import Finding
from . import messages


def check(reading: Reading) -> Iterator[Finding]:
    build = torch_build.installed_build()
    driver = nvml_thread.driver()
    if build is None:
        yield Finding("warning", messages.no_pytorch())
    elif build.xpu:
        yield Finding("warning", messages.only_errors_are_explained(runtime.missing()))
    elif build.hip:
        yield Finding("ok", messages.rocm_build(build))
        yield from _check_age(build)
    elif build.cuda:
        if driver:
            yield _check_driver(build, driver)
        yield from _check_architectures(build, reading)
        yield from _check_age(build)
    elif driver:
        yield Finding("error", messages.cpu_build(build))
    else:
        yield Finding("warning", messages.cpu_build(build))


def _check_driver(build: Build, driver: Driver) -> Finding:
    needed_major, _, _ = (build.cuda or "").partition(".")
    supported_major, _ = driver.cuda
    if needed_major.isdigit() and int(needed_major) > supported_major:
        return Finding("error", messages.driver_is_too_old(build, driver))
    return Finding("ok", messages.cuda_versions(build, driver))


def _check_architectures(build: Build, reading: Reading) -> Iterator[Finding]:
    architectures = torch_build.architectures()
    supported = sorted({*architectures.compiled, *architectures.ptx})
    if not supported:
        return
    # The MIG instances of one GPU share its number.
    gpus = {card.number: card for card in reading.cards}
    problems = []
    for gpu in gpus.values():
        if gpu.capability and not architectures.serve(gpu.capability):
            problems.append(messages.unsupported_gpu(build, gpu, gpu.capability, supported))
    for problem in problems:
        yield Finding("error" if len(problems) == len(gpus) else "warning", problem)


def _check_age(build: Build) -> Iterator[Finding]:
    limitations = []
    for release, limitation in messages.LIMITATIONS_BEFORE.items():
        if build.is_before(release):
            limitations.append(limitation)
    if build.is_before(torch_build.OLDEST):
        yield Finding("error", messages.pytorch_is_too_old(build, limitations))
    elif limitations:
        yield Finding("ok", messages.pytorch_is_supported(build, limitations))
