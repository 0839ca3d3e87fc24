"""MinMax calibration as a running fold: every sample counts, and none is kept."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.calibration.samples import Feed, Samples
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Patch, Stage
from ortquant_fixes.patching.selection import steps

# For each tensor, its lowest and highest values in one sample. They are empty, or +inf and -inf, if it is empty.
Extremes = dict[str, tuple[Any, Any]]
# Steps are `(calibrator, samples, feed) -> Extremes | None`: quicker ways than the augmented graph.
SHORTCUT = Stage()


def _extremes(calibrator: Any, samples: Samples, feed: Feed) -> Extremes:
    for shortcut in steps(SHORTCUT):
        if (found := shortcut(calibrator, samples, feed)) is not None:
            return dict(found)
    names = [value.name for value in calibrator.model.graph.output[calibrator.num_model_outputs :]]
    values = samples.run(calibrator.infer_session, names, feed)
    return {names[i].rpartition("_")[0]: (values[i], values[i + 1]) for i in range(0, len(names), 2)}


class _Fold:
    """The range of one tensor over one batch. A moving average keeps two numbers per sample, to sum as numpy does."""

    def __init__(self, averages: bool) -> None:
        self.history = (bytearray(), bytearray()) if averages else None
        self.range: tuple[NDArray[Any], NDArray[Any]] | None = None

    def add(self, low: NDArray[Any], high: NDArray[Any]) -> None:
        if not low.size or low[0] > high[0]:
            return
        if self.history is not None:
            self.history[0].extend(low.tobytes())
            self.history[1].extend(high.tobytes())
        self.range = (low, high) if self.range is None else (np.fmin(self.range[0], low), np.fmax(self.range[1], high))

    def result(self) -> tuple[NDArray[Any], NDArray[Any]] | None:
        if self.range is None or self.history is None:
            return self.range
        like = self.range[0]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # All NaN, or a mask: the quantizer leaves it float.
            low, high = (np.nanmean(np.frombuffer(side, like.dtype).reshape(-1, like.size), 0) for side in self.history)
        return low, high


def _merged(calibrator: Any, old: Any, new: Any) -> tuple[Any, Any]:
    if calibrator.moving_average:
        low, high = (a + calibrator.averaging_constant * (b - a) for a, b in zip(old, new, strict=True))
        return low, high
    return np.fmin(old[0], new[0]), np.fmax(old[1], new[1])


def _collect(_proceed: Any, calibrator: Any, data_reader: Any) -> None:
    samples, folds = Samples(calibrator, data_reader), dict[str, _Fold]()
    for feed in samples:
        for name, (low, high) in _extremes(calibrator, samples, feed).items():
            if name not in folds:
                folds[name] = _Fold(calibrator.moving_average)
            folds[name].add(low, high)

    earlier = calibrator.calibrate_tensors_range
    ranges = {name: earlier[name].range_value for name in earlier or ()}
    still_empty: set[str] = vars(calibrator).setdefault("_ortquant_empty", set())
    infos = walk.annotations(calibrator.model.graph)
    for name, fold in folds.items():
        found = fold.result()
        if found is None:
            if name not in ranges:
                zero = np.zeros(1, helper.tensor_dtype_to_np_dtype(infos[name].type.tensor_type.elem_type))
                ranges[name] = (zero, zero)
                still_empty.add(name)
            continue
        if calibrator.symmetric:
            widest = np.fmax(np.abs(found[0]), np.abs(found[1]))
            found = (-widest, widest)
        is_new = name not in ranges or name in still_empty
        ranges[name] = found if is_new else _merged(calibrator, ranges[name], found)
        still_empty.discard(name)
    module = probing.upstream("quantization.calibrate")
    calibrator.calibrate_tensors_range = module.TensorsData(module.CalibrationMethod.MinMax, ranges)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    feeds = [*probing.samples(source, 2), {"x": np.full((2, 4), 0.01, np.float32)}]
    return probing.differs(source, probing.static(source, feeds, extra_options={"CalibMaxIntermediateOutputs": 2}))


FIX = Fix(
    name="minmax-samples",
    fault="MinMax calibration forgets samples, fails on empty tensors, and does not say which sample is bad.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    patches=(Patch(seams.seam("calibrate", "MinMaxCalibrater.collect_data", "data_reader"), _collect),),
)
