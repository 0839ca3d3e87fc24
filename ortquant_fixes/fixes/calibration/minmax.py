"""Fixes for MinMax calibration: the nodes that it adds to the model, and how it combines the samples' ranges."""

from __future__ import annotations

import functools
import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.calibration import MINMAX_SHORTCUT, Extremes, Feed, feeds, reduced_extremes
from ortquant_fixes.fixes.hosts.context import swapped
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.selection import steps
from ortquant_fixes.runtime.release import release_is

# --- calibration-graph ---
# This replaces the function that builds the augmented graph of MinMax calibration.
#
# As in upstream, each calibrated tensor `x` gets a ReduceMin and a ReduceMax node, whose flattened results are the new
# outputs `x_ReduceMin` and `x_ReduceMax`. Upstream uses those names even if the model has them already, and searches
# the whole graph for the place of each node. Here the names are made unique, and the nodes are placed in one pass.


# The names that upstream generates. The group is the name of the calibrated tensor.
_GENERATED = re.compile(r"(.*)_Reduce(?:Min|Max)(?:_Reshape)?", re.DOTALL)


def _augment(_proceed: Any, calibrator: Any) -> None:
    model, graph = calibrator.model, calibrator.model.graph
    selected, infos = calibrator.select_tensors_to_calibrate(model)
    names = Names(Names.of_values(graph).taken | Names.of_nodes(graph).taken)

    def add_constant(values: NDArray[Any]) -> str:
        graph.initializer.append(numpy_helper.from_array(values, names.fresh("calibration_constant")))
        return str(graph.initializer[-1].name)

    @functools.cache
    def neutral_element(element_type: int, op_type: str) -> str:
        """Add a constant that does not change the result of that reduction, and return its name."""
        dtype = helper.tensor_dtype_to_np_dtype(element_type)
        return add_constant(np.array([np.inf if op_type == "ReduceMin" else -np.inf], dtype))

    def reduction(tensor: str, op_type: str) -> list[NodeProto]:
        """Add an output for the tensor's minimum or maximum, and return the nodes that compute it."""
        kind = infos[tensor].type.tensor_type
        # Upstream finds the tensor by cutting the name at its last underscore.
        result = names.fresh(f"{tensor}_{op_type}", separator="")
        reduced = names.fresh(f"{result}_Reshape")
        graph.output.append(helper.make_tensor_value_info(result, kind.elem_type, [None]))
        reduce = helper.make_node(op_type, [tensor], [reduced], result, keepdims=1)
        nodes = [reduce, helper.make_node("Reshape", [reduced, flat_shape], [result], reduced)]
        if getattr(calibrator, "per_channel", False):
            axes = [0, *range(2, len(kind.shape.dim))]
            if (walk.default_opset(model) or 0) < 18:
                reduce.attribute.append(helper.make_attribute("axes", axes))
            else:
                reduce.input.append(add_constant(np.array(axes, np.int64)))
        elif release_is("<1.21") and not (kind.HasField("shape") and all(dim.dim_value for dim in kind.shape.dim)):
            # These releases cannot reduce an empty tensor, so it gets one element that changes nothing.
            row, padded = names.fresh("calibration_row"), names.fresh("calibration_padded")
            reduce.input[0] = padded
            nodes[:0] = [
                helper.make_node("Reshape", [tensor, flat_shape], [row]),
                helper.make_node("Concat", [row, neutral_element(kind.elem_type, op_type)], [padded], axis=0),
            ]
        return nodes

    def reductions(tensors: Iterable[str]) -> list[NodeProto]:
        calibrated = [name for name in tensors if name in selected]
        return [node for name in calibrated for node in (*reduction(name, "ReduceMin"), *reduction(name, "ReduceMax"))]

    flat_shape = add_constant(np.array([-1], np.int64))
    nodes = reductions(value.name for value in graph.input)
    for node in graph.node:
        nodes += [node, *reductions(node.output)]
    set_nodes(graph, nodes)
    fit_ir_version(model)
    onnx.save(model, calibrator.augmented_model_path, save_as_external_data=calibrator.use_external_data_format)


def _augment_if_names_clash(proceed: Any, calibrator: Any, *args: Any, **kwargs: Any) -> Any:
    """Let upstream build the graph unless a name would clash. This is used when a subclass or a patch takes part."""
    graph = calibrator.model.graph
    values = Names.of_values(graph).taken
    generated = (_GENERATED.fullmatch(name) for name in values | Names.of_nodes(graph).taken)
    if any(match and match[1] in values for match in generated):
        return _augment(proceed, calibrator)
    return proceed(calibrator, *args, **kwargs)


def _probe_calibration_graph() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { x_ReduceMin = MatMul(x, w)  y = Tanh(x_ReduceMin) }"
    with probing.saved(probing.model(text, w=(4, 4))) as (source, augmented):
        seams.upstream().create_calibrator(source, augmented_model_path=augmented)
    return False


CALIBRATION_GRAPH = Fix(
    name="calibration-graph",
    fault="The nodes that MinMax calibration adds clash with the model's names.",
    probe=_probe_calibration_graph,
    cure=(Patch(seams.MINMAX_AUGMENT, _augment, replaces=True),),
    relies_on=(seams.CALIBRATION,),
    fallback=(Patch(seams.MINMAX_AUGMENT, _augment_if_names_clash, replaces=True),),
)


# --- Combining the ranges of many samples ---
# These classes combine the minima and maxima of any number of samples into one range per tensor, in bounded memory.
# `RunningMinMax` is plain MinMax calibration, and `MeanMinMax` is its moving average. Both get one `Extremes` per
# sample, in which each tensor is a slice of the columns.


Range = tuple[NDArray[Any], NDArray[Any]]
_SAMPLES_PER_PAGE = 64


class RunningMinMax:
    """Keeps the lowest minimum and the highest maximum. NaN is ignored, unless there is no other value."""

    def __init__(self) -> None:
        self.so_far: Range | None = None

    def add(self, sample: Extremes) -> None:
        last_low, last_high = self.so_far or (sample.low, sample.high)
        low, high = np.fmin(last_low, sample.low), np.fmax(last_high, sample.high)
        # An empty tensor has low > high. One that is NaN whenever it is not empty must not pass for always empty.
        only_nan = (low > high) & (np.isnan(last_low) | np.isnan(sample.low))
        self.so_far = np.where(only_nan, np.nan, low), np.where(only_nan, np.nan, high)

    def range_of(self, columns: slice, dtype: Any) -> Range | None:
        """Return the range of the tensor in these columns, or None if it was always empty."""
        assert self.so_far is not None
        low, high = self.so_far[0][columns], self.so_far[1][columns]
        return None if (low > high).all() else (low.astype(dtype), high.astype(dtype))


class MeanMinMax:
    """Averages the minima and the maxima over the samples in which a tensor is not empty.

    A running sum would round differently from upstream's `np.mean`. So all values are kept, in pages in a temporary
    file, and are read back one tensor at a time.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.page_offsets: list[int] = []
        # A page has the axes [column, sample, low or high], so that one read gives a tensor's part of it.
        self.open_page: NDArray[np.float32] = np.empty((0, _SAMPLES_PER_PAGE, 2), np.float32)
        self.filled = 0  # The number of samples in the open page.

    def add(self, sample: Extremes) -> None:
        if self.filled == _SAMPLES_PER_PAGE:
            self.page_offsets.append(self.file.tell())
            self.file.write(self.open_page.tobytes())
            self.filled = 0
        if not self.filled:
            self.open_page = np.empty((sample.low.size, _SAMPLES_PER_PAGE, 2), np.float32)
        self.open_page[:, self.filled] = np.stack([sample.low, sample.high], axis=1)
        self.filled += 1

    def _read(self, page_offset: int, columns: slice) -> NDArray[np.float32]:
        template = self.open_page[columns]
        self.file.seek(page_offset + columns.start * self.open_page.strides[0])
        return np.frombuffer(self.file.read(template.nbytes), np.float32).reshape(template.shape)

    def range_of(self, columns: slice, dtype: Any) -> Range | None:
        """Return the range of the tensor in these columns, or None if it was always empty."""
        parts = [self._read(offset, columns) for offset in self.page_offsets]
        parts.append(self.open_page[columns, : self.filled])
        lows, highs = np.concatenate(parts, axis=1).T  # Each has the axes [sample, column].
        is_empty = lows > highs
        if is_empty.all():
            return None
        lows, highs = (values[~is_empty[:, 0]].astype(dtype, order="C") for values in (lows, highs))
        # Older releases call np.mean, which rounds float16 differently from np.nanmean.
        mean = np.mean if release_is("<1.21") and not np.isnan([lows, highs]).any() else np.nanmean
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # All NaN, or an overflow: that tensor will stay float.
            return mean(lows, 0), mean(highs, 0)


# --- minmax-fold ---
# This replaces MinMax's `collect_data` with one that updates the ranges after each sample, and keeps no outputs.
#
# Upstream keeps the outputs of all samples. If `CalibMaxIntermediateOutputs` limits their number, it discards them at
# the limit without using them. Its moving average also includes the infinite extremes of an empty tensor.


def _extremes(calibrator: Any, feed: Feed) -> Extremes:
    for shortcut in steps(MINMAX_SHORTCUT):
        found = shortcut(calibrator, feed)
        if found is not None:
            return found
    added_outputs = calibrator.infer_session.get_outputs()[calibrator.num_model_outputs :]
    return reduced_extremes(calibrator.infer_session, [output.name for output in added_outputs], feed)


def _batch_ranges(calibrator: Any, reader: Any, dtypes: dict[str, Any]) -> Iterator[tuple[str, Range | None]]:
    """Yield each tensor's name and its range over this reader's samples, or None if it was empty in all of them."""
    with tempfile.TemporaryFile() as file:
        fold = MeanMinMax(file) if calibrator.moving_average else RunningMinMax()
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
    """Run upstream's `collect_data` without its limit on kept outputs, which are only two numbers per tensor."""
    with swapped(calibrator, max_intermediate_outputs=None):
        proceed(calibrator, *args, **kwargs)


def _collect_minmax(proceed: Any, calibrator: Any, data_reader: Any) -> None:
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


def _probe_minmax_fold() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    feeds = [*probing.samples(source, 2), {"x": np.full((2, 4), 0.01, np.float32)}]
    return probing.differs(source, probing.static(source, feeds, extra_options={"CalibMaxIntermediateOutputs": 2}))


MINMAX_FOLD = Fix(
    name="minmax-fold",
    fault="MinMax calibration ignores samples under `CalibMaxIntermediateOutputs`, and an empty tensor corrupts its "
    "moving average.",
    probe=_probe_minmax_fold,
    cure=(Patch(seams.MINMAX_COLLECT, _collect_minmax, replaces=True),),
    relies_on=(seams.CALIBRATION,),
    fallback=(Patch(seams.MINMAX_COLLECT, _collect_without_limit),),
    report="microsoft/onnxruntime#32577",
)
