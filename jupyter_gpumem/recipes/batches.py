"""Find the samples in a batch of any common structure, and take some of them.

A list or tuple can be read in two ways. It may have an item for each sample. Or it may have the
batch's fields, such as inputs and labels, each with all the samples. The lengths must tell which.
"""

import copy
import dataclasses
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

from . import messages

_MOST_FIELDS = 3
_MOST_FIELDS_OF_TOKENS = 8
_COLOUR_CHANNELS = 3

# These are the numbers of samples that a value could have. None means that it suits any number.
_Counts = set[int] | None


def check_size(name: str, size: object) -> None:
    if isinstance(size, bool) or not isinstance(size, int) or size < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {size!r}")


def sample_count(batch: Any, known: int | None) -> int:
    """Return the number of samples, or raise ValueError if there is no single answer."""
    counts = _possible_counts(batch, is_fields=_is_sequence_of_fields(batch))
    if counts is None:
        counts = _possible_counts_without_arrays(batch)
    if known is not None:
        if counts and known in counts:
            return known
        raise ValueError(messages.no_common_length(sorted({*_lengths(batch), known})))
    if not counts:
        raise ValueError(messages.no_common_length(sorted(set(_lengths(batch)))))
    if len(counts) == 1:
        return min(counts)
    if isinstance(batch, list) and _is_record(batch[0]):
        return len(batch)
    raise ValueError(messages.ambiguous_length(sorted(counts)))


def split(batch: Any, part: slice, count: int) -> Any:
    """Return the same structure with only this part of its `count` samples."""
    return _take(batch, part, count, "batch", is_fields=_is_sequence_of_fields(batch))


def _is_sequence_of_fields(batch: Any) -> bool:
    """Decide for the batch itself. A DataLoader gives a list of fields, which can look alike."""
    if not isinstance(batch, list):
        return _is_tuple_of_fields(batch)
    lengths = set(_lengths(batch))
    if not lengths:
        return False
    first = batch[0]
    if not _is_array(first):
        # A single sample usually has numbers or flat tensors, and a field has neither.
        is_batched = all(map(_has_several_dimensions, _leaves(batch)))
        return is_batched and len(lengths) == 1 and len(batch) <= _MOST_FIELDS
    if len(lengths) > 1:
        # Two arrays of different lengths are more likely mismatched fields than two samples.
        return len(batch) == 2
    if _looks_like_tokens(first):
        return len(batch) <= _MOST_FIELDS_OF_TOKENS
    is_an_image = len(first.shape) == 3 and first.shape[0] == _COLOUR_CHANNELS
    return len(batch) <= _MOST_FIELDS and not is_an_image


def _looks_like_tokens(array: Any) -> bool:
    dtype = _dtype_name(array)
    is_integer = "int" in dtype and "uint8" not in dtype  # Bytes are usually pixels.
    return is_integer and _has_several_dimensions(array)


def _take(value: Any, part: slice, count: int, path: str, is_fields: bool = False) -> Any:
    if _is_array(value):
        return value[part]
    fields = _named_fields(value)
    if fields is not None:
        taken = {}
        for key, field in fields.items():
            taken[key] = _take(field, part, count, f"{path}[{key!r}]")
        return _with_fields(value, taken, part)
    if not isinstance(value, list | tuple):
        _refuse_if_it_has_samples(value, count, path)
        return value
    if not is_fields and _has_an_item_for_each_sample(value, count, path):
        return value[part]
    items = []
    for position, item in enumerate(value):
        items.append(_take(item, part, count, f"{path}[{position}]"))
    return type(value)(items)


def _has_an_item_for_each_sample(items: Any, count: int, path: str) -> bool:
    if len(items) != count or not _are_alike(items):
        return False
    inner_counts = _in_common(map(_possible_counts, items))
    if inner_counts:
        is_ambiguous = count in inner_counts
    else:
        # A DataLoader turns the samples' strings into tuples with an item for each sample.
        is_ambiguous = all(isinstance(item, tuple) and len(item) == count for item in items)
    if is_ambiguous:
        raise ValueError(messages.ambiguous_axis(path, count))
    return True


def _with_fields(value: Any, fields: dict[Any, Any], part: slice) -> Any:
    """Return a copy of a mapping, a named tuple or a dataclass, with these values in its fields."""
    if isinstance(value, tuple):
        return type(value)(*fields.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return fields
    result = copy.copy(value)
    for key, field in fields.items():
        if isinstance(result, MutableMapping):
            result[key] = field
        else:
            object.__setattr__(result, key, field)  # A dataclass may be frozen.
    # The BatchEncoding of transformers keeps a record for each sample, which `word_ids` reads.
    if getattr(result, "__dict__", {}).get("_encodings"):
        result._encodings = result._encodings[part]
    return result


def _refuse_if_it_has_samples(value: object, count: int, path: str) -> None:
    for name, attribute in getattr(value, "__dict__", {}).items():
        if _is_array(attribute) and attribute.shape[0] == count:
            raise ValueError(messages.cannot_split(f"{path}.{name}", type(value).__name__))


def _possible_counts(value: Any, is_fields: bool = False) -> _Counts:
    """Judge by the lengths of the arrays in the value. Without any, it suits every number."""
    if _is_array(value):
        return {value.shape[0]}
    counts = _in_common(map(_possible_counts, _children(value)))
    if counts is None or is_fields or _named_fields(value) is not None:
        return counts
    if _are_alike(value):  # The items themselves could be the samples.
        return counts | {len(value)}
    return counts


def _possible_counts_without_arrays(batch: Any) -> _Counts:
    """Judge a batch of texts or of token lists."""
    if _named_fields(batch) is not None or _is_tuple_of_fields(batch):
        return _in_common(map(_possible_counts_of_field, _children(batch)))
    items = _children(batch)
    # A list of plain numbers could be the tokens of one sample.
    if all(isinstance(item, int | float) for item in items):
        return None
    counts = {len(items)}
    if all(isinstance(item, list | tuple) for item in items):
        inner_lengths = set(map(len, items))
        if len(inner_lengths) == 1:  # The items could be fields.
            counts |= inner_lengths - {0}
    return counts


def _possible_counts_of_field(field: Any) -> _Counts:
    children = _children(field)
    if _named_fields(field) is not None:
        return _in_common(map(_possible_counts_of_field, children))
    if not children:
        return None
    return {len(children)}


def _in_common(all_counts: Iterable[_Counts]) -> _Counts:
    known = [counts for counts in all_counts if counts is not None]
    if not known:
        return None
    return set.intersection(*known)


def _named_fields(value: Any) -> dict[Any, Any] | None:
    """Return the fields of a mapping, a named tuple or a dataclass, and None for anything else."""
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def _children(value: Any) -> list[Any]:
    fields = _named_fields(value)
    if fields is not None:
        return list(fields.values())
    if isinstance(value, list | tuple):
        return list(value)
    return []


def _leaves(value: Any) -> list[Any]:
    if _is_array(value):
        return [value]
    leaves = []
    for child in _children(value):
        leaves += _leaves(child)
    return leaves or [value]


def _lengths(value: Any) -> list[int]:
    return [leaf.shape[0] for leaf in _leaves(value) if _is_array(leaf)]


def _is_array(value: object) -> bool:
    """Whether it is a tensor, a NumPy array or a pandas object, with at least one dimension."""
    shape = getattr(value, "shape", None)
    return isinstance(shape, tuple) and len(shape) > 0


def _has_several_dimensions(value: Any) -> bool:
    return _is_array(value) and len(value.shape) > 1


def _is_record(value: Any) -> bool:
    """Whether it has named fields, or is a mixed tuple such as an image and its label."""
    if _named_fields(value) is not None:
        return True
    return isinstance(value, tuple) and not _are_alike(value)


def _is_tuple_of_fields(value: object) -> bool:
    return isinstance(value, tuple) and not all(isinstance(item, str) for item in value)


def _are_alike(items: Any) -> bool:
    """Whether the items could be samples. Inputs and their labels usually differ in kind."""
    if len(set(map(_kind, items))) == 1:
        return True
    return not any(map(_lengths, items))


def _kind(value: Any) -> object:
    if _is_array(value):
        return len(value.shape), _dtype_name(value)
    return type(value)


def _dtype_name(array: Any) -> str:
    return str(getattr(array, "dtype", ""))
