"""Describe a process without giving away anyone's secrets."""

import contextlib
import functools
import os
import re
import sys
from typing import NamedTuple

import psutil

from . import secrets

# These patterns are looked for in the first words of a command line.
_KERNEL = "ipykernel|colab_kernel_launcher"
_SERVER = r"jupyter[-_ ]?(lab|notebook|server|nbclassic|hub)|-m notebook\b"


class Description(NamedTuple):
    """What may be shown of a process."""

    started: float
    user: str | None
    mine: bool
    name: str
    command: str | None  # This is None for another user's process.
    is_kernel: bool
    notebook: str | None


def find(pid: int) -> psutil.Process | None:
    """Return the live process with this pid. A zombie has closed its files, and does not count."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return process
    except (psutil.Error, ValueError, OverflowError):
        return None


def is_mine(process: psutil.Process) -> bool:
    try:
        if sys.platform == "win32":
            return process.username() == psutil.Process().username()
        return process.uids().real == os.getuid()
    except psutil.Error:
        return False


def arguments(process: psutil.Process) -> list[str]:
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def environment(process: psutil.Process) -> dict[str, str]:
    try:
        return process.environ()
    except (psutil.Error, OSError):
        return {}


def is_jupyter_server(process: psutil.Process) -> bool:
    words = [os.path.basename(word) for word in arguments(process)[:3]]
    return bool(re.search(_SERVER, " ".join(words)))


# A reused pid cannot hit this cache: processes are equal only if their start times are too.
@functools.lru_cache(maxsize=256)
def describe(process: psutil.Process) -> Description:
    started = 0.0
    name = "unknown"
    user = None
    with contextlib.suppress(psutil.Error):
        started = process.create_time()
        name = process.name()
        user = process.username()

    mine = is_mine(process)
    words = arguments(process)
    is_kernel = bool(re.search(_KERNEL, " ".join(words[:6])))
    command = None
    notebook = None
    if mine:
        program = [os.path.basename(word) for word in words[:1]]
        command = secrets.masked_command(program + words[1:])
        if is_kernel:
            notebook = environment(process).get("JPY_SESSION_NAME")
    return Description(started, user, mine, name, command, is_kernel, notebook)
