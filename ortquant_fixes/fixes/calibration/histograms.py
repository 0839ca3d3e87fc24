"""Fixes for the calibration methods that build histograms: Entropy, Percentile and Distribution."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.calibration import Feed, feeds, run
from ortquant_fixes.fixes.hosts.first_pass import FIRST_PASS, TensorSummary
from ortquant_fixes.fixes.hosts.job import JOB, RUNNING_JOB
from ortquant_fixes.fixes.hosts.search_hooks import NUM_BINS_OPTION
from ortquant_fixes.graph.types import is_scalable
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.selection import steps

# --- histogram-samples ---
# This replaces the histogram methods' `collect_data`. It needs constant memory, takes samples of any shapes, and gives
# exactly upstream's counts.
#
# Upstream keeps every activation of every sample in memory, because the bin edges depend on the extremes over all of
# them. Here a first pass finds those extremes, and writes the samples to a temporary file. Upstream's own collector
# then lays out the bins from the extremes alone, and a second pass over the file counts the values.


_COLLECTOR_SETTINGS = ("method", "symmetric", "num_bins", "num_quantized_bins", "percentile", "scenario")


class _SampleFile:
    """Keeps the samples for the second pass. The file has no name and is ours alone, so pickle is safe."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.in_memory: list[dict[str, Any]] = []  # For each sample, the inputs that cannot be pickled.

    def __len__(self) -> int:
        return len(self.in_memory)

    def add(self, feed: Feed) -> None:
        arrays = {name: _as_arrays(value) for name, value in feed.items()}
        pickle.dump({name: value for name, value in arrays.items() if value is not None}, self.file, protocol=5)
        self.in_memory.append({name: feed[name] for name, value in arrays.items() if value is None})

    def __iter__(self) -> Iterator[Feed]:
        self.file.seek(0)
        return ({**pickle.load(self.file), **others} for others in self.in_memory)


def _as_arrays(value: Any) -> Any:
    """Return an input as an array or a list, which can be pickled, or None if it has no such form."""
    if hasattr(value, "is_tensor"):  # An OrtValue.
        return value.numpy() if value.is_tensor() else None
    if isinstance(value, list):
        items = [item if type(item) in (bool, int, float, str) else _as_arrays(item) for item in value]
        return None if any(item is None for item in items) else items
    return np.asarray(value) if isinstance(value, np.ndarray) else None


def _collect_extremes(collector: Any, name: str, absolute: bool, extremes: NDArray[Any]) -> NDArray[Any]:
    """Have upstream make or widen a tensor's histogram so that it spans the extremes. Return the values that it got.

    numpy refuses to split a float16 range, or a very narrow one, into many bins. Such a range is widened until it can.
    """
    collect = collector.collect_absolute_value if absolute else collector.collect_value
    as_float32 = extremes.astype(np.float32)
    from_zero = np.append(as_float32, np.float32(0))
    never_empty = np.append(from_zero, np.float32(2**-100))
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        for values in (extremes, as_float32, from_zero):
            try:
                collect({name: values})
            except (ValueError, IndexError, ArithmeticError):
                continue
            return values
        collect({name: never_empty})
    return never_empty


def _lay_out_bins(collector: Any, name: str, summary: TensorSummary, extremes: NDArray[Any]) -> NDArray[Any]:
    """Make room in a tensor's histogram for new values with these extremes. Return the edges to count them between."""
    earlier = collector.histogram_dict.get(name)
    collected = _collect_extremes(collector, name, summary.absolute, extremes)
    counts, edges = collector.histogram_dict[name][:2]
    if summary.absolute and earlier is not None and len(edges) > len(earlier[1]):
        # Upstream stores the edges that it adds in the tensor's type, but counts between the unrounded ones.
        old_edges = earlier[1]
        width = old_edges[1] - old_edges[0]
        edges = np.hstack([old_edges, np.arange(old_edges[-1] + width, np.abs(collected).max() + width, width)])
    counts -= summary.count(collected, edges)  # The extremes will be counted again, with all other values.
    return edges  # type: ignore[no-any-return]


def _gets_histogram(calibrator: Any, name: str, summary: TensorSummary) -> bool:
    """Return whether a tensor can have a histogram: it has values other than NaN, and its range can give a scale.

    The range of any other tensor is stored on the calibrator instead, where `_compute_ranges` finds it.
    """
    unbinned: dict[str, NDArray[Any]] = vars(calibrator).setdefault("_ortquant_unbinned", {})
    histograms = calibrator.collector.histogram_dict
    if summary.extremes is None:
        if name not in histograms:
            unbinned.setdefault(name, np.full(2, np.nan if summary.saw_nan else 0, summary.dtype))
        return False
    earlier = unbinned.pop(name, summary.extremes)
    low, high = np.fmin(earlier[0], summary.extremes[0]), np.fmax(earlier[1], summary.extremes[1])
    if is_scalable(low, high):
        return True
    unbinned[name] = np.array([low, high])
    histograms.pop(name, None)
    return False


def _new_summaries(calibrator: Any) -> dict[str, TensorSummary]:
    offered = (choose(calibrator) for choose in steps(FIRST_PASS))
    summary_class = next(filter(None, offered), TensorSummary)
    outputs = (output.name for output in calibrator.infer_session.get_outputs())
    return {name: summary_class(calibrator) for name in outputs if name in calibrator.tensors_to_calibrate}


def _second_pass(
    calibrator: Any, samples: Iterable[Feed], summaries: dict[str, TensorSummary], edges: dict[str, NDArray[Any]]
) -> None:
    """Add the samples' values to the histograms of the tensors in `edges`."""
    histograms = calibrator.collector.histogram_dict
    for feed in samples:  # `feed` must outlive the counting: in some releases an output shares an input's memory.
        for name, values in zip(edges, run(calibrator.infer_session, list(edges), feed), strict=True):
            histograms[name][0][:] += summaries[name].count(values, edges[name])


def _collect_histograms(proceed: Any, calibrator: Any, data_reader: Any) -> None:
    collector_class = seams.upstream("quantization.calibrate").HistogramCollector
    if calibrator.intermediate_outputs or not isinstance(calibrator.collector, collector_class | None):
        proceed(calibrator, data_reader)  # The caller has collected outputs by itself, or has a collector of its own.
        return
    summaries = _new_summaries(calibrator)
    with tempfile.TemporaryFile() as file:
        samples = _SampleFile(file)
        for feed in feeds(data_reader):
            for name, values in zip(summaries, run(calibrator.infer_session, list(summaries), feed), strict=True):
                summaries[name].add(values)
            samples.add(feed)
        if not calibrator.collector:
            if not samples:
                raise OrtQuantError("No data is collected.")
            calibrator.collector = collector_class(**{name: getattr(calibrator, name) for name in _COLLECTOR_SETTINGS})

        still_to_count = {}
        for name, summary in summaries.items():
            vars(calibrator).setdefault("_ortquant_dtypes", {})[name] = summary.dtype
            if _gets_histogram(calibrator, name, summary) and summary.extremes is not None:
                edges = _lay_out_bins(calibrator.collector, name, summary, summary.extremes)
                counts = summary.equivalent_counts(edges)
                if counts is None:
                    still_to_count[name] = edges
                else:
                    calibrator.collector.histogram_dict[name][0][:] += counts
        if still_to_count:
            _second_pass(calibrator, samples, summaries, still_to_count)


def _join_samples(proceed: Any, collector: Any, name_to_arr: dict[str, Any]) -> Any:
    """Concatenate a tensor's samples if their shapes differ, as upstream's collector would fail to stack them."""

    def joined(arrays: Any) -> Any:
        shapes_differ = isinstance(arrays, list) and len(set(map(np.shape, arrays))) > 1
        return [np.concatenate(arrays, axis=None)] if shapes_differ else arrays

    return proceed(collector, {name: joined(arrays) for name, arrays in name_to_arr.items()})


def _compute_ranges(proceed: Any, calibrator: Any) -> Any:
    """Return upstream's ranges and those of the tensors without a histogram, each in its tensor's float type."""
    module = seams.upstream("quantization.calibrate")
    if calibrator.collector and not calibrator.collector.histogram_dict:  # Upstream would raise.
        ranges = module.TensorsData(module.CalibrationMethod[calibrator.method.capitalize()], {})
    else:
        ranges = proceed(calibrator)
    for name, (low, high) in getattr(calibrator, "_ortquant_unbinned", {}).items():
        ranges.data[name] = module.TensorData(lowest=low, highest=high, avg=low, std=high)
    for name, dtype in getattr(calibrator, "_ortquant_dtypes", {}).items():
        for field in ("lowest", "highest", "avg", "std"):
            if hasattr(ranges[name], field):
                setattr(ranges[name], field, getattr(ranges[name], field).astype(dtype))
    return ranges


_COMPUTE_RANGES = Patch(seams.seam("calibrate", "HistogramCalibrater.compute_data"), _compute_ranges)


def _probe_histogram_samples() -> bool:
    source = probing.model("g (float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    feeds = [*probing.samples(source), {"x": np.ones((1, 4), np.float32)}]
    method = seams.upstream().CalibrationMethod.Entropy
    return probing.differs(source, probing.static(source, feeds, calibrate_method=method))


HISTOGRAM_SAMPLES = Fix(
    name="histogram-samples",
    fault="Histogram calibration stacks all activations in one array, which exhausts memory and fails if their shapes "
    "vary.",
    probe=_probe_histogram_samples,
    cure=(
        Patch(seams.HISTOGRAM_COLLECT, _collect_histograms, replaces=True),
        _COMPUTE_RANGES,
    ),
    relies_on=(seams.CALIBRATION,),
    fallback=(
        Patch(seams.seam("calibrate", "HistogramCollector.collect", "name_to_arr"), _join_samples),
        _COMPUTE_RANGES,
    ),
    report="microsoft/onnxruntime#18792",
)


# --- histogram-bins ---
# The new option `extra_options={"CalibNumBins": n}` sets the number of histogram bins.
#
# Entropy calibration searches for the best window of at least 128 bins. `quantize_static` gives its histogram just 128
# and has no option for more, so the only window is the whole range, and the result is that of MinMax.


def _pass_on_bins(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    job = RUNNING_JOB.get()
    if job and NUM_BINS_OPTION in job.request.extra:
        kwargs["extra_options"] = {**kwargs.get("extra_options", {}), "num_bins": job.request.extra[NUM_BINS_OPTION]}
    return proceed(*args, **kwargs)


def _probe_histogram_bins() -> bool:
    source = probing.model("g (float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    feeds = [{"x": np.random.default_rng(0).standard_t(2, (500, 4)).astype(np.float32)}]
    method = seams.upstream().CalibrationMethod.Entropy
    few, many = (
        probing.static(source, feeds, calibrate_method=method, extra_options={NUM_BINS_OPTION: bins})
        for bins in (128, 256)
    )
    return few == many


HISTOGRAM_BINS = Fix(
    name="histogram-bins",
    fault="`quantize_static` gives Entropy calibration too few bins to search, so its result is that of MinMax.",
    probe=_probe_histogram_bins,
    cure=(JOB, Patch(seams.CREATE_CALIBRATOR, _pass_on_bins)),
    options=(NUM_BINS_OPTION,),
)
