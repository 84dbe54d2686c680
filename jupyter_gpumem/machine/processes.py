"""Who a process is, told without giving away anyone's secrets."""

import contextlib
import functools
import os
import re
import sys
from typing import NamedTuple

import psutil

from . import secrets

_KERNEL = re.compile("ipykernel|colab_kernel_launcher")
_SERVER = re.compile(r"jupyter[-_ ]?(lab|notebook|server|nbclassic|hub)|-m notebook\b")


class Description(NamedTuple):
    """What may be shown of a process."""

    started: float
    user: str | None
    mine: bool
    name: str
    command: str | None  # only of the user's own
    is_kernel: bool
    notebook: str | None


def find(pid: int) -> psutil.Process | None:
    """The live process with this pid. A zombie has closed its files, so it does not count."""
    try:
        process = psutil.Process(pid)
        return process if process.status() != psutil.STATUS_ZOMBIE else None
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
    return bool(_SERVER.search(" ".join(words)))


@functools.lru_cache(maxsize=256)  # a Process is equal only to one with the same start time
def describe(process: psutil.Process) -> Description:
    user, name, started = None, "unknown", 0.0
    with contextlib.suppress(psutil.Error):
        started, name = process.create_time(), process.name()
        user = process.username()
    mine, words = is_mine(process), arguments(process)
    is_kernel = any(_KERNEL.search(word) for word in words[:6])
    command = notebook = None
    if mine:
        program = [os.path.basename(word) for word in words[:1]]
        command = secrets.masked_command(program + words[1:])
    if mine and is_kernel:
        notebook = environment(process).get("JPY_SESSION_NAME")
    return Description(started, user, mine, name, command, is_kernel, notebook)
