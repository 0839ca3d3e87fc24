"""Read calibration samples, and say what is wrong with one that does not fit the model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from ortquant_fixes.errors import OrtQuantError, listing, one_line
from ortquant_fixes.graph.types import dims_of

Feed = Mapping[str, Any]


def _mismatch(model: ModelProto, feed: Feed) -> str | None:
    inputs = {value.name: value.type for value in model.graph.input}
    required = inputs.keys() - {tensor.name for tensor in model.graph.initializer}
    missing = sorted(name for name in required - feed.keys() if not inputs[name].HasField("optional_type"))
    unknown = [name for name in feed if name not in inputs]
    if missing or unknown:
        problem = f"lacks the input {missing[0]!r}" if missing else f"has the unknown input {unknown[0]!r}"
        expected, given = (listing([repr(name) for name in names], 10) for names in (sorted(required), list(feed)))
        return f"{problem}: expected {expected}, got {given}"
    for name, value in feed.items():
        element, dims = inputs[name].tensor_type.elem_type, dims_of(inputs[name])
        if not element or hasattr(value, "is_tensor"):
            continue
        dtype = helper.tensor_dtype_to_np_dtype(element)
        if not isinstance(value, (np.ndarray, list)):
            return (
                f"has the wrong type for input {name!r}: expected a numpy array of {dtype}, got {type(value).__name__}"
            )
        if isinstance(value, np.ndarray) and value.dtype != dtype and dtype.kind != "O":
            return f"has the wrong type for input {name!r}: expected {dtype}, got {value.dtype}"
        shape = list(np.shape(value))
        if dims is not None and len(dims) != len(shape):
            return f"has the wrong rank for input {name!r}: expected {len(dims)} {dims}, got {len(shape)} {shape}"
        if any(isinstance(d, int) and 0 <= d != size for d, size in zip(dims or (), shape, strict=False)):
            return f"has the wrong shape for input {name!r}: expected {dims}, got {shape}"
    return None


class Samples:
    """One pass over a reader. Samples are counted from 0, across a calibrator's batches."""

    def __init__(self, calibrator: Any, reader: Any) -> None:
        self.calibrator, self.reader = calibrator, reader
        self.first = self.index = getattr(calibrator, "_ortquant_samples", 0)

    def __iter__(self) -> Iterator[Feed]:
        if not hasattr(self.reader, "get_next"):
            raise OrtQuantError(f"The calibration data reader needs a get_next(); got a {type(self.reader).__name__}.")
        only_nan: dict[str, bool] = {}
        while (feed := self._next()) is not None:
            for name, value in feed.items():
                if (
                    only_nan.get(name, True)
                    and isinstance(value, np.ndarray)
                    and value.dtype.kind == "f"
                    and value.size
                ):
                    only_nan[name] = bool(np.isnan(value).all())
            yield feed
            self.index = self.calibrator._ortquant_samples = self.index + 1
        if self.index == 0:
            raise OrtQuantError(
                "No data is collected: the calibration data reader gave no samples. Expected at least one dict of "
                f"{listing([repr(value.name) for value in self.calibrator.model.graph.input])}; is the reader used up?"
            )
        if self.first == 0 and (name := next((name for name, flag in only_nan.items() if flag), "")):
            raise OrtQuantError(
                f"Input {name!r} is all NaN in calibration sample 0 and in every later one: expected finite values. "
                "Check how the samples are prepared."
            )

    def _next(self) -> Feed | None:
        feed = self.reader.get_next()
        if feed is not None and not isinstance(feed, Mapping) and (isinstance(feed, np.ndarray) or feed):
            raise OrtQuantError(
                f"Calibration sample {self.index} is a {type(feed).__name__}: expected a dict of input name to array."
            )
        return feed or None

    def run(self, session: Any, outputs: Sequence[str], feed: Feed) -> list[Any]:
        """onnxruntime judges first, so that nothing it accepts is refused."""
        try:
            return list(session.run(list(outputs), feed))[: len(outputs)]
        except MemoryError:
            raise
        except Exception as error:
            problem = _mismatch(self.calibrator.model, feed) or f"makes the model fail: {one_line(error)}"
            raise OrtQuantError(f"Calibration sample {self.index} {problem}. Mend the reader's samples.") from error
