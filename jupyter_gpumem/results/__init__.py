"""Results are frozen dataclasses whose fields are their JSON keys.

They have names and numbers only, so they keep none of the user's objects alive. A field that
starts with an underscore is for the package's own use, and is no key.
"""

import dataclasses
import json
from typing import Any


def to_json(result: object) -> str:
    return json.dumps(as_json(result))


def as_json(result: Any) -> Any:
    """Turn a result into plain data for `json.dumps`."""
    if dataclasses.is_dataclass(result):
        names = [field.name for field in dataclasses.fields(result)]
        return {name: as_json(getattr(result, name)) for name in names if not name.startswith("_")}
    if isinstance(result, dict):
        return {key: as_json(value) for key, value in result.items()}
    if isinstance(result, list | tuple):
        return [as_json(item) for item in result]
    return result
