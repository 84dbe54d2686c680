"""The records of past releases."""

import dataclasses
import importlib
import pkgutil

from jupyter_gpumem import results

from .machine import TESTS

RECORDS = sorted((TESTS / "released").glob("*.json"))


def result_classes():
    return {
        name: value
        for module in pkgutil.iter_modules(results.__path__, f"{results.__name__}.")
        for name, value in vars(importlib.import_module(module.name)).items()
        if dataclasses.is_dataclass(value)
    }
