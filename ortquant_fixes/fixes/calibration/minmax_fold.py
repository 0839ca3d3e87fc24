"""MinMax calibration that updates the ranges sample by sample, so that every sample counts and none is kept.

Upstream keeps the outputs of all samples. If `CalibMaxIntermediateOutputs` limits their number, it throws them away at
the limit without using them. Its moving average also includes the infinite extremes of an empty tensor.
"""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import TensorProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.calibration.folds import Mean, Range, Widest
from ortquant_fixes.fixes.hosts.calibration import MINMAX_SHORTCUT, Extremes, Feed, feeds, reduced_extremes
from ortquant_fixes.fixes.hosts.context import swapped
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.selection import steps


def _extremes(calibrator: Any, feed: Feed) -> Extremes:
    for shortcut in steps(MINMAX_SHORTCUT):
        found = shortcut(calibrator, feed)
        if found is not None:
            return found
    added_outputs = calibrator.infer_session.get_outputs()[calibrator.num_model_outputs :]
    return reduced_extremes(calibrator.infer_session, [output.name for output in added_outputs], feed)


def _batch_ranges(calibrator: Any, reader: Any, dtypes: dict[str, Any]) -> Iterator[tuple[str, Range | None]]:
    """Each tensor's range over this reader's samples, or None if it was empty in all of them."""
    with tempfile.TemporaryFile() as file:
        fold = Mean(file) if calibrator.moving_average else Widest()
        last_sample = None
        for feed in feeds(reader):
            last_sample = _extremes(calibrator, feed)
            fold.add(last_sample)
        if last_sample is None:
            if calibrator.calibrate_tensors_range is None:
                raise OrtQuantError("No data is collected.")
            return
        start = 0
        for name, width in last_sample.widths.items():
            yield name, fold.range_of(slice(start, start + width), dtypes[name])
            start += width


def _merged(calibrator: Any, old: Any, new: Any) -> tuple[Any, Any]:
    """Combine the range from earlier `collect_data` calls with this call's, as upstream does."""
    if calibrator.moving_average:
        low, high = (a + calibrator.averaging_constant * (b - a) for a, b in zip(old, new, strict=True))
        return low, high
    return np.fmin(old[0], new[0]), np.fmax(old[1], new[1])


def _collect_without_limit(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> None:
    """The fallback: upstream's code, without the limit. It keeps only two numbers per tensor and sample."""
    with swapped(calibrator, max_intermediate_outputs=None):
        proceed(calibrator, *args, **kwargs)


def _collect(proceed: Any, calibrator: Any, data_reader: Any) -> None:
    if calibrator.intermediate_outputs:  # The caller has collected outputs by itself.
        _collect_without_limit(proceed, calibrator, data_reader)
        return
    earlier = calibrator.calibrate_tensors_range
    ranges = {name: earlier[name].range_value for name in earlier or ()}
    # The tensors that have been empty in every sample so far. Their range of 0 to 0 gives way to the first real one.
    still_empty: set[str] = vars(calibrator).setdefault("_ortquant_empty", set())
    dtypes: dict[str, Any] = defaultdict(lambda: np.float32)
    for name, value in walk.value_infos(calibrator.model.graph).items():
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            dtypes[name] = np.float16
    for name, found in _batch_ranges(calibrator, data_reader, dtypes):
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
    module = seams.upstream("quantization.calibrate")
    calibrator.calibrate_tensors_range = module.TensorsData(module.CalibrationMethod.MinMax, ranges)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    feeds = [*probing.samples(source, 2), {"x": np.full((2, 4), 0.01, np.float32)}]
    return probing.differs(source, probing.static(source, feeds, extra_options={"CalibMaxIntermediateOutputs": 2}))


MINMAX_FOLD = Fix(
    name="minmax-fold",
    fault="MinMax calibration folds its samples wrongly: it forgets some, or lets an empty tensor spoil the mean.",
    probe=_probe,
    cure=(Patch(seams.MINMAX_COLLECT, _collect, replaces=True),),
    relies_on=(seams.CALIBRATION,),
    fallback=(Patch(seams.MINMAX_COLLECT, _collect_without_limit),),
    report="microsoft/onnxruntime#32577",
)
