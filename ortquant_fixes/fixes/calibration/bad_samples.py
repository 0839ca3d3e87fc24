"""Say which calibration sample does not fit the model, and how.

A sample is examined only after onnxruntime has failed on it, so every sample that onnxruntime accepts still passes.
The one exception is an input that is NaN in all samples, from which no scale can be computed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, TypeProto, helper

from ortquant_fixes.errors import OrtQuantError, explained, listing, one_line
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.calibration import Feed
from ortquant_fixes.graph.types import dims_of
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.samples.kept import KEEPING


def _wrong_names(model: ModelProto, feed: Feed) -> str | None:
    inputs = {value.name: value.type for value in model.graph.input}
    required = inputs.keys() - {tensor.name for tensor in model.graph.initializer}
    missing = sorted(name for name in required - feed.keys() if not inputs[name].HasField("optional_type"))
    unknown = [name for name in feed if name not in inputs]
    if not missing and not unknown:
        return None
    problem = f"lacks the input {missing[0]!r}" if missing else f"has the unknown input {unknown[0]!r}"
    expected = listing([repr(name) for name in sorted(required)], 10)
    given = listing([repr(name) for name in feed], 10)
    return f"{problem}: expected {expected}, got {given}"


def _wrong_value(name: str, value: Any, declared: TypeProto) -> str | None:
    element_type, dims = declared.tensor_type.elem_type, dims_of(declared)
    if not element_type or hasattr(value, "is_tensor"):  # Sequences, maps and OrtValues are not examined.
        return None
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    if not isinstance(value, (np.ndarray, list)):
        return f"has the wrong type for input {name!r}: expected a numpy array of {dtype}, got {type(value).__name__}"
    is_text = dtype.kind == "O"  # onnxruntime takes strings in several dtypes.
    if isinstance(value, np.ndarray) and value.dtype != dtype and not is_text:
        return f"has the wrong type for input {name!r}: expected {dtype}, got {value.dtype}"
    if dims is None:
        return None
    shape = list(np.shape(value))
    if len(dims) != len(shape):
        return f"has the wrong rank for input {name!r}: expected {len(dims)} {dims}, got {len(shape)} {shape}"
    if any(isinstance(dim, int) and dim >= 0 and dim != size for dim, size in zip(dims, shape, strict=True)):
        return f"has the wrong shape for input {name!r}: expected {dims}, got {shape}"
    return None


def _mismatch(model: ModelProto, feed: Feed) -> str | None:
    """Return how a sample differs from the model's inputs, in words that follow "Calibration sample 3", or None."""
    if problem := _wrong_names(model, feed):
        return problem
    declared = {value.name: value.type for value in model.graph.input}
    problems = (_wrong_value(name, value, declared[name]) for name, value in feed.items())
    return next(filter(None, problems), None)


class _WatchedReader:
    """Wraps the user's reader, and remembers which sample it gave last.

    `count` is the number of samples given so far, including those of earlier `collect_data` calls.
    """

    def __init__(self, reader: Any, count: int) -> None:
        self.reader, self.count = reader, count
        self.in_use: Any = None
        self.is_used_up = False
        self.only_nan: dict[str, bool] = {}  # For each float input, whether all of its values so far were NaN.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.reader, name)

    def get_next(self) -> Any:
        self.in_use = None  # An error in the reader itself is not the last sample's fault.
        feed = self.reader.get_next()
        self.is_used_up = not isinstance(feed, np.ndarray) and not feed
        if not self.is_used_up:
            self.in_use = feed
            self.count += 1
            if isinstance(feed, Mapping):
                self._look_for_nan(feed)
                if kept := KEEPING.get():
                    kept.offer(feed)
        return feed

    def _look_for_nan(self, feed: Feed) -> None:
        for name, value in feed.items():
            has_floats = isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 0
            if has_floats and self.only_nan.get(name, True):
                self.only_nan[name] = bool(np.isnan(value).all())


def _problem(model: ModelProto, feed: Any, error: Exception) -> str:
    if not isinstance(feed, Mapping):
        return f"is a {type(feed).__name__}: expected a dict of input name to array"
    return _mismatch(model, feed) or f"makes the model fail: {one_line(error)}"


def _require_numbers(calibrator: Any, reader: _WatchedReader) -> None:
    """Refuse an input that is always NaN, but only if it needs a range: others may use NaN for a missing value."""
    for name, is_always_nan in reader.only_nan.items():
        if is_always_nan and name in calibrator.select_tensors_to_calibrate(calibrator.model)[0]:
            raise OrtQuantError(
                f"Input {name!r} is all NaN in calibration sample 0 and in every later one: expected finite values. "
                "Check how the samples are prepared."
            )


def _collect(proceed: Any, calibrator: Any, data_reader: Any) -> None:
    """Run `collect_data`, and if it fails, raise an error that names the sample and what is wrong with it."""
    if not hasattr(data_reader, "get_next"):
        raise OrtQuantError(f"The calibration data reader needs a get_next(); got a {type(data_reader).__name__}.")
    earlier_samples = getattr(calibrator, "_ortquant_samples", 0)
    reader = _WatchedReader(data_reader, earlier_samples)
    try:
        proceed(calibrator, reader)
    except (OSError, MemoryError):
        raise
    except Exception as error:
        if reader.in_use is not None and not isinstance(error, OrtQuantError):
            problem = _problem(calibrator.model, reader.in_use, error)
            raise explained(
                error, f"Calibration sample {reader.count - 1} {problem}. Correct the reader's samples."
            ) from error
        if reader.is_used_up and reader.count == earlier_samples:
            inputs = listing([repr(value.name) for value in calibrator.model.graph.input])
            raise OrtQuantError(
                "No data is collected: the calibration data reader gave no samples. "
                f"Expected at least one dict of {inputs}; is the reader used up?"
            ) from error
        if reader.is_used_up and not earlier_samples:
            _require_numbers(calibrator, reader)
        raise
    calibrator._ortquant_samples = reader.count
    if not earlier_samples:
        _require_numbers(calibrator, reader)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    feeds = [*probing.samples(source, 77), {"x": np.ones((2, 5), np.float32)}]
    return not probing.complains(lambda: probing.static(source, feeds), " 77")


BAD_SAMPLES = Fix(
    name="bad-samples",
    kind=Kind.DIAGNOSIS,
    fault="Calibration does not say which sample is bad.",
    probe=_probe,
    cure=(
        Patch(seams.MINMAX_COLLECT, _collect),
        Patch(seams.HISTOGRAM_COLLECT, _collect),
    ),
)
