"""`release`, which ends the kernel, and `--keep` and `restore`, which save its variables.

Start at `release.py`, `keeping.py` and `restore.py`, which are the commands. They use:

- `files.py` and `waiting.py`, which know where each notebook's files are;
- `pickling/`, which writes and reads the file;
- `state/`, which keeps what is in no variable, such as settings and changes inside modules;
- `proof/`, which checks the file in a second process before the kernel ends.
"""
