"""Random classes, containers and subclasses of built-in types, as the source of a cell."""

import random

IMPORTS = "import collections, datetime, decimal, fractions, threading, numpy as np\n"

# For each base: the arguments that make one, with ITEMS for a list of other values.
BASES = {
    "object": "",
    "list": "ITEMS",
    "tuple": "ITEMS",
    "dict": "enumerate(ITEMS)",
    "set": "'abc'",
    "frozenset": "[1, 2.5]",
    "str": "'text'",
    "bytes": "b'raw'",
    "bytearray": "b'raw'",
    "int": "7",
    "float": "0.5",
    "complex": "1j",
    "ValueError": "'bad', 3",
    "collections.deque": "ITEMS, 9",
    "collections.OrderedDict": "enumerate(ITEMS)",
    "collections.defaultdict": "list, enumerate(ITEMS)",
    "collections.Counter": "'aab'",
    "datetime.date": "2020, 1, 2",
    "decimal.Decimal": "'1.5'",
    "fractions.Fraction": "1, 3",
}
_IMMUTABLE = {"tuple", "frozenset", "str", "bytes", "int", "float", "complex"}
_IMMUTABLE |= {"datetime.date", "decimal.Decimal", "fractions.Fraction"}
SOUND_METHODS = [
    "",
    "",
    "def append(self, item): self.count += 1",
    "def __setitem__(self, key, item): raise TypeError(self.a)",
    "def __hash__(self): return 1",
    "def __eq__(self, other): return True",
]
DOUBTFUL_METHODS = [
    "def __getstate__(self): return {k: v for k, v in vars(self).items() if k != 'b'}",
    "def __getstate__(self): return dict(vars(self), a=None)",
    "def __getstate__(self): return dict(vars(self))",
    "def __setstate__(self, state): vars(self).update(state, a=[state['a']])",
    "def __setstate__(self, state): raise KeyError('version')",
    "def __reduce__(self): return list, ()",
    "def __reduce__(self): return type(self), ()",
]
SCALARS = ["1", "-0.0", "float('nan')", "None", "True", "'é\\ud800'", "b''", "2**70"]

# This reads an object in its own way, and uses nothing of the package's.
DESCRIBE = """
def describe(value, path=()):
    if any(value is outer for outer in path): return "cycle"
    inner = lambda items: [describe(item, (*path, value)) for item in items]
    found = [type(value).__name__]
    for base in type(value).__mro__:
        if base in (list, tuple, collections.deque): found += inner(base.__iter__(value))
        elif base is dict: found += inner(dict.keys(value)) + inner(dict.values(value))
        elif base in (set, frozenset): found += sorted(inner(base.__iter__(value)), key=str)
        elif base is BaseException: found += inner(value.args)
        elif base is np.ndarray: found += [value.tolist(), str(value.dtype)]
        elif base in (str, bytes, bytearray, int, float, complex, datetime.date, decimal.Decimal, fractions.Fraction):
            found.append(ascii(base.__repr__(value)))
    for name in ("a", "b", "maxlen", "default_factory"):
        if hasattr(value, name) and not isinstance(value, type):
            found += [name, *inner([getattr(value, name)])]
    return found
"""


class Notebook:
    """`sound` has the variables whose classes leave pickling alone, and that hold no lock."""

    def __init__(self, seed, variables):
        self._rng, self._is_sound = random.Random(seed), True
        self.lines, self.names, self.sound = [], [], set()
        for number in range(variables):
            self._is_sound = True
            name = f"v{seed}_{number}"
            self.lines.append(f"{name} = {self._value(name, depth=2)}")
            self.names.append(name)
            if self._is_sound:
                self.sound.add(name)

    def _value(self, name, depth):
        rng = self._rng
        kind = rng.choice(["instance"] * 4 + ["container"] * 2 + ["earlier", "other"])
        if depth < 0 or (depth < 2 and rng.random() < 0.6):
            return rng.choice(SCALARS)
        if kind == "earlier" and self.names:
            earlier = rng.choice(self.names)
            self._is_sound &= earlier in self.sound
            return earlier
        if kind == "other":
            other = rng.choice(
                ["np.arange(6).reshape(2, 3).T", "{1, 'a', (2,)}", "threading.Lock()"]
            )
            self._is_sound &= "Lock" not in other
            return other
        items = "[" + ", ".join(self._value(f"{name}_{n}", depth - 1) for n in range(2)) + "]"
        if kind == "instance":
            return self._instance(name, items, depth)
        return rng.choice(
            ["{}", "tuple({})", "dict(enumerate({}))", "collections.deque({})"]
        ).format(items)

    def _instance(self, name, items, depth):
        rng = self._rng
        base = rng.choice(list(BASES))
        method = rng.choice(SOUND_METHODS)
        if rng.random() < 0.25:
            method, self._is_sound = rng.choice(DOUBTFUL_METHODS), False
        if "__setitem__" in method and base.endswith(("OrderedDict", "Counter")):
            method = ""  # Their own constructors call it.
        self._is_sound &= base != "fractions.Fraction"  # It is written in Python, with slots.
        arguments = BASES[base].replace("ITEMS", items)
        body = [method or "pass"]
        if base in ("object", "list", "dict") and rng.random() < 0.3:
            body.append("__slots__ = ('a', 'b', '__dict__')")
        if base != "object" and rng.random() < 0.6:  # Its signature is not its base's.
            if base in _IMMUTABLE:
                body.append("def __new__(cls, *, given): return super().__new__(cls, *given)")
            else:
                body.append("def __init__(self, *, given): super().__init__(*given)")
            arguments = f"given=[{arguments}]"
        self.lines.append(f"class C{name}({base}):\n    " + "\n    ".join(body))
        a, b = (self._value(f"{name}_{attribute}", depth - 1) for attribute in "ab")
        self.lines.append(f"made['{name}'] = C{name}({arguments})")
        itself = f"made['{name}']"
        self.lines.append(f"{itself}.a, {itself}.b = {a}, {rng.choice([b, b, itself])}")
        return itself

    @property
    def source(self):
        return IMPORTS + "made = {}\n" + "\n".join(self.lines) + "\ndel made"
