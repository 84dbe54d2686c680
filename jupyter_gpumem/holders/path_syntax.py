"""The syntax of a path, such as `runs['best'].model`, as regular expressions."""

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
BRACKETS = rf"""\[(?:{_STRING}|[^\]'"])*\]"""
STEP = rf"\.[^.\[\]]+|{BRACKETS}"
