"""Histogram calibration in constant memory, for samples of any shapes, with upstream's very counts.

Upstream keeps every activation of every sample, as bin edges come from the extremes over all of them. Here a first
pass finds the extremes, upstream's collector lays out the bins from those alone, and a second pass over the spooled
samples counts. Counts add exactly.
"""

from __future__ import annotations

import pickle
import tempfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.calibration.samples import Samples
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph.ranges import is_scalable
from ortquant_fixes.patching.fix import Fix, Patch, Stage
from ortquant_fixes.patching.selection import steps

# Steps are `(calibrator) -> type[Survey] | None`: a kind of first pass that can spare the second.
SURVEY = Stage()


class Survey:
    """What the first pass learns about one tensor."""

    def __init__(self, calibrator: Any) -> None:
        self.absolute = calibrator.method == "percentile" and calibrator.symmetric
        self.landmarks: NDArray[Any] | None = None  # The lowest value, the highest, and the one nearest to zero.
        self.dtype: Any = np.float32
        self.saw_nan = False

    def add(self, values: NDArray[Any]) -> None:
        self.dtype, values = values.dtype, values.ravel()
        if values.size and np.isnan(low := values.min()):
            self.saw_nan, values = True, values[~np.isnan(values)]
            low = values.min() if values.size else low
        if not values.size:
            return
        high = nearest = values.max()
        if self.absolute:
            self.add_magnitudes(magnitudes := np.abs(values))
            nearest = np.copysign(magnitudes.min(), high if high >= magnitudes.min() else low)
        if self.landmarks is not None:
            low, high = min(low, self.landmarks[0]), max(high, self.landmarks[1])
            nearest = min(nearest, self.landmarks[2], key=abs)
        self.landmarks = np.array([low, high, nearest], self.dtype)

    def add_magnitudes(self, magnitudes: NDArray[Any]) -> None:
        """For subclasses."""

    def counts(self, edges: NDArray[Any]) -> NDArray[Any] | None:
        """Counts that lead to the same range as the true ones, if the first pass is enough to tell."""
        return None

    def count(self, values: NDArray[Any], edges: NDArray[Any]) -> NDArray[Any]:
        return np.histogram(np.abs(values) if self.absolute else values, edges)[0]


def _lay_out_bins(collector: Any, name: str, survey: Survey, landmarks: NDArray[Any]) -> NDArray[Any]:
    """Let upstream make or widen the histogram, and leave none of the landmarks in it. Return the edges."""
    table = collector.histogram_dict
    before = table.get(name)
    collect = collector.collect_absolute_value if survey.absolute else collector.collect_value
    # numpy cannot split a float16 range, or a very narrow one, into that many bins.
    wide = landmarks.astype(np.float32)
    for attempt in (
        landmarks,
        wide,
        np.append(wide, np.array([0], np.float32)),
        np.append(wide, np.array([0, 2**-100], np.float32)),
    ):
        try:
            with np.errstate(over="raise", invalid="raise", divide="raise"):
                collect({name: attempt})
            break
        except (ValueError, IndexError, ArithmeticError):
            if attempt.size > landmarks.size + 1:
                raise
    counts, edges = table[name][:2]
    if survey.absolute and before is not None and len(edges) > len(before[1]):
        # Upstream counts between the edges that it adds before it rounds them.
        width = before[1][1] - before[1][0]
        edges = np.hstack([before[1], np.arange(before[1][-1] + width, np.abs(attempt).max() + width, width)])
    counts -= survey.count(attempt, edges)
    return edges  # type: ignore[no-any-return]


def _collect(_proceed: Any, calibrator: Any, data_reader: Any) -> None:
    if not calibrator.collector:
        settings = ("method", "symmetric", "num_bins", "num_quantized_bins", "percentile", "scenario")
        kind = probing.upstream("quantization.calibrate").HistogramCollector
        calibrator.collector = kind(**{name: getattr(calibrator, name) for name in settings})
    table, session = calibrator.collector.histogram_dict, calibrator.infer_session
    survey_kind = next(filter(None, (choose(calibrator) for choose in steps(SURVEY))), Survey)
    names = [output.name for output in session.get_outputs() if output.name in calibrator.tensors_to_calibrate]
    surveys = {name: survey_kind(calibrator) for name in names}
    samples = Samples(calibrator, data_reader)
    with tempfile.TemporaryFile() as spool:  # Nameless and ours alone, so pickle is safe.
        for feed in samples:
            for name, values in zip(names, samples.run(session, names, feed), strict=True):
                surveys[name].add(values)
            pickle.dump({k: v.numpy() if hasattr(v, "is_tensor") else v for k, v in feed.items()}, spool, protocol=5)

        pending = {}
        for name, survey in surveys.items():
            if (landmarks := _record_extremes(calibrator, name, survey)) is not None:
                edges = _lay_out_bins(calibrator.collector, name, survey, landmarks)
                if (counts := survey.counts(edges)) is None:
                    pending[name] = edges
                else:
                    table[name][0][:] += counts
        spool.seek(0)
        for _ in range(samples.first, samples.index) if pending else ():
            feed = pickle.load(spool)  # Held by name: in some releases an output can share an input's memory.
            for name, values in zip(pending, session.run(list(pending), feed), strict=True):
                table[name][0][:] += surveys[name].count(values, pending[name])


def _record_extremes(calibrator: Any, name: str, survey: Survey) -> NDArray[Any] | None:
    """Return the landmarks of a tensor that gets a histogram. The others are remembered by their extremes."""
    bare: dict[str, NDArray[Any]] = vars(calibrator).setdefault("_ortquant_bare", {})
    vars(calibrator).setdefault("_ortquant_dtypes", {})[name] = survey.dtype
    if survey.landmarks is None:
        if name not in calibrator.collector.histogram_dict:
            bare.setdefault(name, np.full(2, np.nan if survey.saw_nan else 0, survey.dtype))
        return None
    earlier = bare.pop(name, survey.landmarks)
    extremes = np.array([np.fmin(earlier[0], survey.landmarks[0]), np.fmax(earlier[1], survey.landmarks[1])])
    if is_scalable(*extremes):
        return survey.landmarks
    bare[name] = extremes
    calibrator.collector.histogram_dict.pop(name, None)
    return None


def _compute(proceed: Any, calibrator: Any) -> Any:
    module = probing.upstream("quantization.calibrate")
    if calibrator.collector and not calibrator.collector.histogram_dict:
        ranges = module.TensorsData(module.CalibrationMethod[calibrator.method.capitalize()], {})
    else:
        ranges = proceed(calibrator)
    for name, (low, high) in getattr(calibrator, "_ortquant_bare", {}).items():
        ranges.data[name] = module.TensorData(lowest=low, highest=high, avg=low, std=high)
    for name, dtype in getattr(calibrator, "_ortquant_dtypes", {}).items():
        for field in ("lowest", "highest", "avg", "std"):
            if hasattr(ranges[name], field):
                setattr(ranges[name], field, getattr(ranges[name], field).astype(dtype))
    return ranges


def _probe() -> bool:
    source = probing.model("g (float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    feeds = [*probing.samples(source), {"x": np.ones((1, 4), np.float32)}]
    method = probing.upstream().CalibrationMethod.Entropy
    return probing.differs(source, probing.static(source, feeds, calibrate_method=method))


FIX = Fix(
    name="histogram-samples",
    fault="Histogram methods keep every activation, and fail on varying shapes, infinities and float16.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    patches=(
        Patch(seams.seam("calibrate", "HistogramCalibrater.collect_data", "data_reader"), _collect),
        Patch(seams.seam("calibrate", "HistogramCalibrater.compute_data"), _compute),
    ),
)
