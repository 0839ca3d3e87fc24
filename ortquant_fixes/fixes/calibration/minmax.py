"""MinMax calibration as a running fold: every sample counts, and none is kept."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import TensorProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.calibration.folds import Extremes, Mean, Range, Widest
from ortquant_fixes.fixes.calibration.samples import Feed, Samples
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Patch, Stage
from ortquant_fixes.patching.selection import steps

# Steps are `(calibrator, samples, feed) -> Extremes | None`: quicker ways than the augmented graph.
SHORTCUT = Stage()


def _extremes(calibrator: Any, samples: Samples, feed: Feed) -> Extremes:
    for shortcut in steps(SHORTCUT):
        found: Extremes | None = shortcut(calibrator, samples, feed)
        if found is not None:
            return found
    names = [value.name for value in calibrator.model.graph.output[calibrator.num_model_outputs :]]
    values = samples.run(calibrator.infer_session, names, feed)
    # In the order of their names, as in a shortcut.
    firsts = sorted((names[index].rpartition("_")[0], index) for index in range(0, len(names), 2))
    low, high = (np.concatenate([np.array([], np.float32), *(values[i + side] for _, i in firsts)]) for side in (0, 1))
    return Extremes({name: values[index].size for name, index in firsts}, low, high)


def _batch_ranges(calibrator: Any, samples: Samples, dtypes: dict[str, Any]) -> Iterator[tuple[str, Range | None]]:
    with tempfile.TemporaryFile() as spool:
        fold = Mean(spool) if calibrator.moving_average else Widest()
        widths, end = dict[str, int](), 0
        for feed in samples:
            fold.add(row := _extremes(calibrator, samples, feed))
            widths = row.widths
        for name, width in widths.items():
            yield name, fold.range_of(slice(end, end := end + width), dtypes[name])


def _merged(calibrator: Any, old: Any, new: Any) -> tuple[Any, Any]:
    if calibrator.moving_average:
        low, high = (a + calibrator.averaging_constant * (b - a) for a, b in zip(old, new, strict=True))
        return low, high
    return np.fmin(old[0], new[0]), np.fmax(old[1], new[1])


def _collect(_proceed: Any, calibrator: Any, data_reader: Any) -> None:
    earlier = calibrator.calibrate_tensors_range
    ranges = {name: earlier[name].range_value for name in earlier or ()}
    still_empty: set[str] = vars(calibrator).setdefault("_ortquant_empty", set())
    dtypes = {
        name: np.float16 if value.type.tensor_type.elem_type == TensorProto.FLOAT16 else np.float32
        for name, value in walk.value_infos(calibrator.model.graph).items()
    }
    for name, found in _batch_ranges(calibrator, Samples(calibrator, data_reader), dtypes):
        if found is None:
            if name not in ranges:
                ranges[name] = (np.zeros(1, dtypes[name]), np.zeros(1, dtypes[name]))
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
