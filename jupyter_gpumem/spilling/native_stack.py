"""Find out whether a compiled extension is among the callers of an operation.

An extension may take a tensor's address and then call PyTorch for a new tensor. A move at that
moment would leave it with a stale address.
"""

import ctypes
import functools
import os
import sysconfig

import torch

_MOST_FRAMES = 1024
_TRUSTED_FOLDERS = (
    os.path.realpath(os.path.dirname(torch.__file__)) + os.sep,
    os.path.realpath(os.path.join(sysconfig.get_path("platstdlib"), "lib-dynload")) + os.sep,
)


class NativeStack:
    """The libraries that were on the stack when this was made are the program's own."""

    def __init__(self) -> None:
        self._at_the_start = _libraries_on_the_stack()

    def has_a_stranger(self) -> bool:
        newcomers = _libraries_on_the_stack() - self._at_the_start
        return any(not library.startswith(_TRUSTED_FOLDERS) for library in newcomers)


def _libraries_on_the_stack() -> set[str]:
    addresses = (ctypes.c_void_p * _MOST_FRAMES)()
    depth = _libc().backtrace(addresses, _MOST_FRAMES)
    return set(map(_library_at, addresses[:depth]))


@functools.cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)


@functools.cache
def _library_at(address: int) -> str:
    # The first of the four fields of a `Dl_info` is the library's file.
    info = (ctypes.c_char_p * 4)()
    _libc().dladdr(ctypes.c_void_p(address), info)
    return os.path.realpath(os.fsdecode(info[0] or b""))
