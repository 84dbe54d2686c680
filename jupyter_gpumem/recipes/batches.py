"""Find the samples in a batch of any common structure, and take some of them.

A list or tuple can have an item for each sample, or the batch's fields, each with all the samples.
The lengths must tell which.
"""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

_MOST_FIELDS, _MOST_FIELDS_OF_TOKENS = 3, 8
_COLOURS = 3


def sample_count(batch: Any, known: int | None) -> int:
    """Raises ValueError if there is no one answer."""
    counts = _counts(batch, is_fields=_is_list_of_fields(batch))
    if counts is None:
        counts = _counts_without_arrays(batch)
    if not counts or (known is not None and known not in counts):
        lengths = sorted({*_lengths(batch), *([] if known is None else [known])})
        found = f"these have the lengths {lengths}" if lengths else "it has none"
        raise ValueError(f"the batch needs tensors of one length in their first dimension; {found}")
    if known is not None or len(counts) == 1:
        return known or min(counts)
    if isinstance(batch, list) and _is_a_record(batch[0]):
        return len(batch)
    raise ValueError(
        f"the batch could have {' or '.join(map(str, sorted(counts)))} samples. Stack samples that "
        "have one shape, and give fields as a tuple or a dict."
    )


def split(batch: Any, part: slice, count: int) -> Any:
    """The same structure, with these samples."""
    return _take(batch, part, count, "batch", is_fields=_is_list_of_fields(batch))


def _is_list_of_fields(batch: Any) -> bool:
    """For the batch itself. A DataLoader gives its fields as a list, and they can be alike."""
    if not isinstance(batch, list) or not _lengths(batch):
        return _is_tuple_of_fields(batch)
    leaves, lengths = _leaves(batch), set(_lengths(batch))
    if not _is_array(batch[0]):  # one sample has numbers or flat tensors, and a field has neither
        is_batched = all(_is_array(each) and len(each.shape) > 1 for each in leaves)
        return is_batched and len(lengths) == 1 and len(batch) <= _MOST_FIELDS
    if len(lengths) > 1:  # inputs and labels of different lengths are a mistake, and not samples
        return len(batch) == 2
    shape = batch[0].shape
    if len(shape) > 1 and "int" in str(getattr(batch[0], "dtype", "")).replace("uint8", ""):
        return len(batch) <= _MOST_FIELDS_OF_TOKENS
    is_an_image = len(shape) == 3 and shape[0] == _COLOURS
    return len(batch) <= _MOST_FIELDS and not is_an_image


def _take(value: Any, part: slice, count: int, path: str, is_fields: bool = False) -> Any:
    if _is_array(value):
        return value[part]
    if (fields := _fields(value)) is not None:
        taken = {key: _take(each, part, count, f"{path}[{key!r}]") for key, each in fields.items()}
        return _rebuilt(value, taken, part)
    if not isinstance(value, list | tuple):
        _refuse_if_it_has_samples(value, count, path)
        return value
    if not is_fields and _has_an_item_for_each_sample(value, count, path):
        return value[part]
    return type(value)(_take(each, part, count, f"{path}[{n}]") for n, each in enumerate(value))


def _has_an_item_for_each_sample(items: Any, count: int, path: str) -> bool:
    if len(items) != count or not _are_alike(items):
        return False
    # Collating turns each sample's strings into tuples, and leaves no other list as it was.
    is_collated = all(isinstance(each, tuple) and len(each) == count for each in items)
    inside = _common([_counts(each) for each in items]) or ({count} if is_collated else set())
    if count not in inside:
        return True
    raise ValueError(
        f"{path} has {count} items of {count} each, so either could be the samples. Stack the "
        "samples, or give the fields as a dict."
    )


def _is_array(value: object) -> bool:
    """A tensor, or NumPy's or pandas' like, with at least one dimension."""
    shape = getattr(value, "shape", None)
    return isinstance(shape, tuple) and len(shape) > 0


def _is_a_record(value: Any) -> bool:
    """A dict, or a tuple of unlike things such as an image and its label."""
    return _fields(value) is not None or (isinstance(value, tuple) and not _are_alike(value))


def _is_tuple_of_fields(value: object) -> bool:
    return isinstance(value, tuple) and not all(isinstance(each, str) for each in value)


def _fields(value: Any) -> dict[Any, Any] | None:
    """Of a mapping, a named tuple or a dataclass."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return None


def _parts(value: Any) -> list[Any]:
    fields = _fields(value)
    if fields is not None:
        return list(fields.values())
    return list(value) if isinstance(value, list | tuple) else []


def _rebuilt(value: Any, fields: dict[Any, Any], part: slice) -> Any:
    if isinstance(value, tuple):
        return type(value)(*fields.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return fields
    made = copy.copy(value)
    for key, each in fields.items():
        if isinstance(made, MutableMapping):
            made[key] = each
        else:
            object.__setattr__(made, key, each)  # a dataclass may be frozen
    if getattr(made, "__dict__", {}).get("_encodings"):  # a BatchEncoding's, for `word_ids`
        made._encodings = made._encodings[part]
    return made


def _refuse_if_it_has_samples(value: object, count: int, path: str) -> None:
    for name, attribute in getattr(value, "__dict__", {}).items():
        if _is_array(attribute) and attribute.shape[0] == count:
            kind = type(value).__name__
            raise ValueError(f"cannot split {path}.{name}, inside a {kind}. Give a dict instead.")


def _leaves(value: Any) -> list[Any]:
    parts = [] if _is_array(value) else _parts(value)
    return [leaf for each in parts for leaf in _leaves(each)] if parts else [value]


def _lengths(value: Any) -> list[int]:
    return [each.shape[0] for each in _leaves(value) if _is_array(each)]


def _counts(value: Any, is_fields: bool = False) -> set[int] | None:
    """The numbers of samples that it could have. None if it has no array, and so suits any."""
    if _is_array(value):
        return {value.shape[0]}
    as_fields = _common([_counts(each) for each in _parts(value)])
    if as_fields is None or is_fields or _fields(value) is not None or not _are_alike(value):
        return as_fields
    return as_fields | {len(value)}


def _counts_without_arrays(value: Any, bare: bool = False) -> set[int] | None:
    """Of a batch of texts or token lists. A list of `bare` numbers counts only inside one."""
    if _fields(value) is not None or (_is_tuple_of_fields(value) and not bare):
        return _common([_counts_without_arrays(each, bare=True) for each in _parts(value)])
    items = _parts(value)
    is_numbers = all(isinstance(each, int | float) for each in items)
    if not items or (is_numbers and not bare):
        return None
    inner = {len(each) if isinstance(each, list | tuple) else 0 for each in items}
    could_be_fields = not bare and len(inner) == 1 and inner != {0}
    return {len(items)} | (inner if could_be_fields else set())


def _common(counts: list[set[int] | None]) -> set[int] | None:
    known = [each for each in counts if each is not None]
    return set.intersection(*known) if known else None


def _are_alike(items: Any) -> bool:
    """Whether these could be samples, unlike inputs beside their labels."""
    return len({_kind(each) for each in items}) == 1 or not any(map(_lengths, items))


def _kind(value: Any) -> object:
    return (len(value.shape), str(getattr(value, "dtype", ""))) if _is_array(value) else type(value)
