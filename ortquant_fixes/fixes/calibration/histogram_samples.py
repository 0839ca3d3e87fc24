"""Histogram calibration in constant memory, for samples of any shapes, with upstream's very counts.

Upstream keeps every activation of every sample, as bin edges come from the extremes over all of them. Here a first
pass finds the extremes, upstream's collector lays out the bins from those alone, and a second pass over the spooled
samples counts. Counts add exactly.
"""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.calibration import Feed, feeds, run
from ortquant_fixes.fixes.hosts.first_pass import FIRST_PASS, TensorSummary
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph.ranges import is_scalable
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.patching.selection import steps


def _lay_out_bins(collector: Any, name: str, summary: TensorSummary, extremes: NDArray[Any]) -> NDArray[Any]:
    """Let upstream make or widen the histogram, and leave none of the extremes in it. Return the edges."""
    table = collector.histogram_dict
    before = table.get(name)
    collect = collector.collect_absolute_value if summary.absolute else collector.collect_value
    # numpy cannot split a float16 range, or a very narrow one, into that many bins.
    wide = extremes.astype(np.float32)
    for attempt in (
        extremes,
        wide,
        np.append(wide, np.array([0], np.float32)),
        np.append(wide, np.array([0, 2**-100], np.float32)),
    ):
        try:
            with np.errstate(over="raise", invalid="raise", divide="raise"):
                collect({name: attempt})
            break
        except (ValueError, IndexError, ArithmeticError):
            if attempt.size > extremes.size + 1:
                raise
    counts, edges = table[name][:2]
    if summary.absolute and before is not None and len(edges) > len(before[1]):
        # Upstream counts between the edges that it adds before it rounds them.
        width = before[1][1] - before[1][0]
        edges = np.hstack([before[1], np.arange(before[1][-1] + width, np.abs(attempt).max() + width, width)])
    counts -= summary.count(attempt, edges)
    return edges  # type: ignore[no-any-return]


class _Spool:
    """The samples, for a second pass. The file is nameless and ours alone, so pickle is safe."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.held: list[dict[str, Any]] = []  # For each sample, its values that are not arrays or lists of arrays.

    def add(self, feed: Feed) -> None:
        plain = {name: _as_arrays(value) for name, value in feed.items()}
        pickle.dump({name: value for name, value in plain.items() if value is not None}, self.file, protocol=5)
        self.held.append({name: feed[name] for name, value in plain.items() if value is None})

    def __iter__(self) -> Iterator[Feed]:
        self.file.seek(0)
        return ({**pickle.load(self.file), **held} for held in self.held)


def _as_arrays(value: Any) -> Any:
    """A value in a form that can be pickled, or None."""
    if hasattr(value, "is_tensor"):  # An OrtValue.
        return value.numpy() if value.is_tensor() else None
    if isinstance(value, list):
        items = [item if type(item) in (bool, int, float, str) else _as_arrays(item) for item in value]
        return None if any(item is None for item in items) else items
    return np.asarray(value) if isinstance(value, np.ndarray) else None


def _collect(proceed: Any, calibrator: Any, data_reader: Any) -> None:
    kind = probing.upstream("quantization.calibrate").HistogramCollector
    if calibrator.intermediate_outputs or not isinstance(calibrator.collector, kind | None):
        proceed(calibrator, data_reader)  # The caller has collected some by itself, or has a collector of its own.
        return
    session = calibrator.infer_session
    summary_kind = next(filter(None, (choose(calibrator) for choose in steps(FIRST_PASS))), TensorSummary)
    names = [output.name for output in session.get_outputs() if output.name in calibrator.tensors_to_calibrate]
    summaries = {name: summary_kind(calibrator) for name in names}
    with tempfile.TemporaryFile() as file:
        spool = _Spool(file)
        for feed in feeds(data_reader):
            for name, values in zip(names, run(session, names, feed), strict=True):
                summaries[name].add(values)
            spool.add(feed)
        if not spool.held and not calibrator.collector:
            raise ValueError("No data is collected.")
        if not calibrator.collector:
            settings = ("method", "symmetric", "num_bins", "num_quantized_bins", "percentile", "scenario")
            calibrator.collector = kind(**{name: getattr(calibrator, name) for name in settings})
        table, pending = calibrator.collector.histogram_dict, {}
        for name, summary in summaries.items():
            if (extremes := _record_extremes(calibrator, name, summary)) is not None:
                edges = _lay_out_bins(calibrator.collector, name, summary, extremes)
                if (counts := summary.counts(edges)) is None:
                    pending[name] = edges
                else:
                    table[name][0][:] += counts
        if pending:
            for feed in spool:  # Held by name: in some releases an output can share an input's memory.
                for name, values in zip(pending, run(session, list(pending), feed), strict=True):
                    table[name][0][:] += summaries[name].count(values, pending[name])


def _join_samples(proceed: Any, collector: Any, name_to_arr: dict[str, Any]) -> Any:
    """Upstream stacks a tensor's samples, which fails if their shapes differ."""

    def joined(arrays: Any) -> Any:
        is_ragged = isinstance(arrays, list) and len(set(map(np.shape, arrays))) > 1
        return [np.concatenate(arrays, axis=None)] if is_ragged else arrays

    return proceed(collector, {name: joined(arrays) for name, arrays in name_to_arr.items()})


def _record_extremes(calibrator: Any, name: str, summary: TensorSummary) -> NDArray[Any] | None:
    """Return the extremes of a tensor that gets a histogram. The others are remembered by their extremes."""
    bare: dict[str, NDArray[Any]] = vars(calibrator).setdefault("_ortquant_bare", {})
    vars(calibrator).setdefault("_ortquant_dtypes", {})[name] = summary.dtype
    if summary.extremes is None:
        if name not in calibrator.collector.histogram_dict:
            bare.setdefault(name, np.full(2, np.nan if summary.saw_nan else 0, summary.dtype))
        return None
    earlier = bare.pop(name, summary.extremes)
    widest = np.array([np.fmin(earlier[0], summary.extremes[0]), np.fmax(earlier[1], summary.extremes[1])])
    if is_scalable(*widest):
        return summary.extremes
    bare[name] = widest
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


_COMPUTE = Patch(seams.seam("calibrate", "HistogramCalibrater.compute_data"), _compute)


def _probe() -> bool:
    source = probing.model("g (float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    feeds = [*probing.samples(source), {"x": np.ones((1, 4), np.float32)}]
    method = probing.upstream().CalibrationMethod.Entropy
    return probing.differs(source, probing.static(source, feeds, calibrate_method=method))


FIX = Fix(
    name="histogram-samples",
    kind=Kind.CORRECTNESS,
    fault="Histogram methods bin all samples as one array, which fills memory and fails on varying shapes.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(
        Patch(seams.HISTOGRAM_COLLECT, _collect, replaces=True),
        _COMPUTE,
    ),
    relies_on=(seams.CALIBRATION,),
    fallback=(Patch(seams.seam("calibrate", "HistogramCollector.collect", "name_to_arr"), _join_samples), _COMPUTE),
)
