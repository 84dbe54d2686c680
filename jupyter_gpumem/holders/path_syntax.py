"""Regular expressions for the steps of a path, such as `runs['best'].model`.

The magics need them at load time, so they are kept apart from the modules that search the heap.
"""

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
BRACKETS = rf"""\[(?:{_STRING}|[^\]'"])*\]"""
STEP = rf"\.[^.\[\]]+|{BRACKETS}"
