"""Results are frozen dataclasses whose fields are their JSON keys."""

import dataclasses
from typing import Any


def as_json(result: Any) -> Any:
    """Plain data for `json.dumps`. Fields that start with an underscore are for the views."""
    if dataclasses.is_dataclass(result):
        names = (field.name for field in dataclasses.fields(result))
        return {name: as_json(getattr(result, name)) for name in names if name[0] != "_"}
    if isinstance(result, dict):
        return {key: as_json(value) for key, value in result.items()}
    if isinstance(result, list | tuple):
        return [as_json(item) for item in result]
    return result
