"""Have Linux refuse to truncate or remove files, which also binds C code and child processes."""

import ctypes
import os
import struct
import sys

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # They are the same on every processor.
_ASK_FOR_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_REMOVE_FOLDER, _REMOVE_FILE, _MOVE, _TRUNCATE = 1 << 4, 1 << 5, 1 << 13, 1 << 14
_DESTRUCTION = _REMOVE_FOLDER | _REMOVE_FILE | _MOVE | _TRUNCATE
_VERSION_WITH_TRUNCATE = 3  # It came with Linux 6.2.


def forbid_destruction(exempt: list[str]) -> None:
    """It does nothing where Landlock is missing or too old."""
    if sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    no_size = ctypes.c_size_t(0)
    if libc.syscall(_CREATE_RULESET, None, no_size, _ASK_FOR_VERSION) < _VERSION_WITH_TRUNCATE:
        return
    handled = struct.pack("=Q", _DESTRUCTION)
    ruleset = libc.syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)
    for folder in exempt:
        handle = os.open(folder, os.O_PATH)
        libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", _DESTRUCTION, handle), 0)
        os.close(handle)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    libc.syscall(_RESTRICT_SELF, ruleset, 0)
