"""Read samples from Python objects, in the forms that data loaders and tokenizers yield. No framework is imported."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.errors import OrtQuantError, listing
from ortquant_fixes.samples.files import stacked
from ortquant_fixes.samples.inputs import Inputs, Sample

MOST_SAMPLES = 10_000  # A loader may be endless, and its samples are kept on disk.
_ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def _plain(value: Any) -> Any:
    """Return a framework's tensor, on any device, as a numpy array. Anything else is returned as it is."""
    if not hasattr(value, "numpy"):
        return value
    for method in ("detach", "cpu"):
        value = getattr(value, method)() if hasattr(value, method) else value
    return (value.float() if str(getattr(value, "dtype", "")) == "torch.bfloat16" else value).numpy()


def _is_encoding(value: Any) -> bool:
    """Return whether this is what the `tokenizers` package gives for one text."""
    return all(hasattr(value, field) for field in _ENCODING_FIELDS.values())


def _is_group(value: Any) -> bool:
    """Return whether this holds several arrays.

    A DataLoader turns tuples into lists, but a list of numbers is one array.
    """
    if isinstance(value, list) and value:
        return isinstance(value[0], Mapping) or bool(getattr(_plain(value[0]), "shape", ())) or _is_group(value[0])
    return isinstance(value, tuple)


def _inputs_by_position(parts: Sequence[Any], inputs: Inputs) -> list[str] | None:
    """Return the inputs that the parts stand for, in order. One more part may follow them, which is a label.

    A part counts as an optional input if it is None or has that input's type and shape.
    """
    for count in (len(parts), len(parts) - 1):
        names = inputs.fed[:count]
        if len(names) == count and set(inputs.required) <= set(names):
            optional = ((name, part) for name, part in zip(names, parts, strict=False) if name not in inputs.required)
            if all(part is None or inputs.accepts(name, _plain(part)) for name, part in optional):
                return names
    return inputs.required if len(parts) - len(inputs.required) in (0, 1) else None


def _named(given: Any, inputs: Inputs, source: str) -> dict[str, Any]:
    """Return the arrays of one sample by input name, with its label under "label"."""
    if isinstance(given, Mapping):
        return {key: _plain(value) for key, value in given.items()}
    if _is_encoding(given):
        return {name: getattr(given, field) for name, field in _ENCODING_FIELDS.items() if name in inputs.types}
    if isinstance(given, (str, bytes, Path)) and not inputs.takes_text():
        raise OrtQuantError(f"{source} is a {type(given).__name__}. Yield the arrays that the model takes instead.")
    if not _is_group(given):
        return {"": _plain(given)}
    if len(given) in (1, 2) and (isinstance(given[0], Mapping) or _is_group(given[0]) or _is_encoding(given[0])):
        arrays, rest = _named(given[0], inputs, source), given[1:]
    elif (names := _inputs_by_position(given, inputs)) is not None:
        pairs = zip(names, given, strict=False)
        arrays = {name: _plain(part) for name, part in pairs if part is not None or name in inputs.required}
        rest = given[len(names) :]
    else:
        raise OrtQuantError(
            f"{source} has {len(given)} parts, and the model takes {listing([repr(n) for n in inputs.required], 10)}. "
            "Yield these in order, with a label at the end if you have one, or yield a dict by input name."
        )
    return {**arrays, "label": _plain(rest[0])} if rest else arrays


def _items(data: Any) -> Iterable[Any]:
    if hasattr(data, "get_next"):
        return iter(lambda: data.get_next() or None, None)
    if hasattr(data, "__iter__"):
        return data  # type: ignore[no-any-return]
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        return (data[index] for index in range(len(data)))
    raise OrtQuantError(f"The data is a {type(data).__name__}. Give a path, or something that yields samples.")


def _spool(sample: Sample, path: Path) -> Callable[[], Sample]:
    """Save a sample to a file, and return a function that loads it.

    A data loader can be read only once, and may reuse its buffers. A label may be any object, so it stays in memory.
    """
    try:
        np.savez(path, *(array.astype(str) if array.dtype == object else array for array in sample.feed.values()))
    except OSError as error:
        raise OSError(error.errno, f"Cannot keep {sample.name} in '{path}': {error.strerror}") from error
    label = sample.label.copy() if isinstance(sample.label, np.ndarray) else sample.label
    return partial(_load, path, list(sample.feed), label, sample.name)


def _load(path: Path, names: list[str], label: Any, source: str) -> Sample:
    with np.load(path) as stored:
        arrays: Iterator[NDArray[Any]] = (a.astype(object) if a.dtype.kind == "U" else a for a in stored.values())
        return Sample(dict(zip(names, arrays, strict=True)), label, source)


def from_object(inputs: Inputs, data: Any, scratch: Path, origin: str = "") -> list[Callable[[], Sample]]:
    """Return a function that loads each sample of an iterable, a reader or a dict of stacked arrays.

    In messages, `origin` follows a sample's number.
    """
    if callable(data) and not hasattr(data, "__iter__") and not hasattr(data, "get_next"):
        data = data()
    if isinstance(data, Mapping):  # Such as a tokenizer's output for a list of texts.
        wanted = {*inputs.match(list(data), "The data").values(), inputs.label_key(data)}
        return stacked(inputs, {key: np.asarray(_plain(data[key])) for key in data if key in wanted}, "the data")
    folder, loaders = Path(tempfile.mkdtemp(dir=scratch)), list[Callable[[], Sample]]()
    for index, given in enumerate(_items(data)):
        if index == MOST_SAMPLES:
            inputs.notices[f"Only the first {MOST_SAMPLES} samples were read."] = None
            break
        source = f"Sample {index}{origin}"
        loaders.append(_spool(inputs.sample(_named(given, inputs, source), source), folder / f"{index}.npz"))
    return loaders
