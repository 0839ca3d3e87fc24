"""Adapt a sample to a model's input names, types and shapes where that is unambiguous, and refuse it otherwise."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from ortquant_fixes.errors import OrtQuantError, listing
from ortquant_fixes.graph.types import Dim, dims_of

Feed = dict[str, NDArray[Any]]
_LABEL_KEYS = ("label", "labels")


class Sample(NamedTuple):
    feed: Feed
    label: Any  # None if there is none.
    name: str  # How messages refer to it.


def _fits(dims: list[Dim], shape: tuple[int, ...]) -> bool:
    sizes = zip(dims, shape, strict=False)
    return len(dims) == len(shape) and not any(isinstance(d, int) and 0 <= d != size for d, size in sizes)


class Inputs:
    """A model's inputs. `notices` collects one message for each kind of adaptation that the samples needed."""

    def __init__(self, model: ModelProto) -> None:
        defaults = {tensor.name for tensor in model.graph.initializer}
        self.types = {value.name: value.type for value in model.graph.input}
        optional = {
            name: kind.optional_type.elem_type for name, kind in self.types.items() if kind.HasField("optional_type")
        }
        self.types.update(optional)
        self.fed = [name for name in self.types if name not in defaults]  # With the optional ones.
        self.required = [name for name in self.fed if name not in optional]
        self.notices: dict[str, None] = {}

    def takes_text(self) -> bool:
        return any(kind.tensor_type.elem_type == TensorProto.STRING for kind in self.types.values())

    def accepts(self, name: str, value: Any) -> bool:
        """Return whether the value has a type and a shape that can be made to fit the named input."""
        trial = copy.copy(self)
        trial.notices = {}
        try:
            trial._shaped(name, trial._typed(name, np.asarray(value), ""), "")
        except ValueError:  # Ours, or numpy's for a ragged list.
            return False
        return True

    def label_key(self, keys: Collection[str]) -> str | None:
        return next((key for key in _LABEL_KEYS if key in keys and key not in self.types), None)

    def sample(self, arrays: Mapping[str, Any], source: str) -> Sample:
        key = self.label_key(arrays)
        return Sample(self.conform(arrays, source), None if key is None else arrays[key], source)

    def match(self, keys: list[str], source: str) -> dict[str, str]:
        """Return, for each input of the model, which of the sample's keys holds it."""
        keys = [key for key in keys if key != self.label_key(keys)]
        main = self.required or self.fed
        if len(main) == 1 == len(keys) and keys[0] not in self.types:
            if keys[0]:
                self.notices[f"The array {keys[0]!r} was taken for the only input, {main[0]!r}."] = None
            return {main[0]: keys[0]}
        if missing := [name for name in self.required if name not in keys]:
            held = listing([repr(key) for key in keys]) if any(keys) else "no named array"
            raise OrtQuantError(
                f"{source} lacks the input {missing[0]!r}; it holds {held}. Save an .npz with an array for each of "
                f"{listing([repr(name) for name in self.required], 10)}."
            )
        if extra := [repr(key) for key in keys if key not in self.types]:
            self.notices[f"Ignored, as the model has no such input: {listing(extra)}."] = None
        return {key: key for key in keys if key in self.types}

    def conform(self, arrays: Mapping[str, Any], source: str) -> Feed:
        """Return the arrays as a feed, with the names, types and shapes that the model takes."""
        keys = self.match(list(arrays), source)
        return {
            name: self._shaped(name, self._typed(name, np.asarray(arrays[key]), source), source)
            for name, key in keys.items()
        }

    def _typed(self, name: str, array: NDArray[Any], source: str) -> NDArray[Any]:
        if not (element := self.types[name].tensor_type.elem_type):
            raise OrtQuantError(f"The input {name!r} is not a tensor, so {source} cannot hold it. Use quantize_static.")
        dtype = helper.tensor_dtype_to_np_dtype(element)
        # An .npz has no bfloat16, so float32 stands for it.
        is_widened = element == TensorProto.BFLOAT16 and array.dtype == np.float32
        if array.dtype == dtype or is_widened or (dtype.kind == "O" and array.dtype.kind == "U"):
            return np.array(array, dtype, order="C")
        is_float, is_whole = dtype.kind == array.dtype.kind == "f", {dtype.kind, array.dtype.kind} <= set("biu")
        if is_float or is_whole:
            with np.errstate(over="ignore"):
                cast = array.astype(dtype, order="C")
            if np.array_equal(np.isfinite(cast), np.isfinite(array)) if is_float else np.array_equal(cast, array):
                self.notices[f"The input {name!r} was cast from {array.dtype} to {dtype}."] = None
                return cast
        # Integers for floats are often pixels that were never normalized.
        raise OrtQuantError(
            f"{source} holds {array.dtype} for the input {name!r}, which takes {dtype}, and a cast could change its "
            f"meaning. Prepare the values as the model expects them, and save them as {dtype}."
        )

    def _shaped(self, name: str, array: NDArray[Any], source: str) -> NDArray[Any]:
        dims = dims_of(self.types[name])
        if dims is None or _fits(dims, array.shape):
            return array
        if _fits(dims, (1, *array.shape)):
            self.notices[f"The input {name!r} got a batch axis."] = None
            return array[None]
        raise OrtQuantError(
            f"{source} has the shape {list(array.shape)} for the input {name!r}, which takes {dims}. Reshape it."
        )
