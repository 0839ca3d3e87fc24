"""Fixes for the ways to configure static quantization: `get_qdq_config`, tensor overrides, `static_quantize_runner`."""

from __future__ import annotations

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, helper, numpy_helper

from ortquant_fixes.errors import MissingFileError, OrtQuantError, listing, warn, warn_of_unknown
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.request import static_op_types
from ortquant_fixes.fixes.tools import tool_seams
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.functions import called_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.patching.selection import bind
from ortquant_fixes.runtime.release import release_is


def has_runner() -> bool:
    return release_is(tool_seams.RUNNER_RELEASES)


def _one_layer() -> ModelProto:
    return probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))


def _graph_only(source: Any) -> ModelProto:
    """Return the given model, or load it from its path without its external data."""
    return source if isinstance(source, ModelProto) else onnx.load_model(source, load_external_data=False)


def _save_with_samples(source: ModelProto, path: str) -> None:
    """Save the model, and save random samples beside it in the layout that the runner reads."""
    for number, feed in enumerate(probing.samples(source)):
        folder = Path(path).with_name(f"test_data_set_{number}")
        folder.mkdir(parents=True, exist_ok=True)
        for index, values in enumerate(feed.values()):
            onnx.save_tensor(numpy_helper.from_array(values), folder / f"input_{index}.pb")
    onnx.save(source, path)


def run_command(source: ModelProto, *flags: Any, path: str = "model/in.onnx") -> ModelProto:
    """Run `static_quantize_runner` in the current folder for a probe, and return the quantized model."""
    _save_with_samples(source, path)
    arguments, sys.argv = sys.argv, ["static_quantize_runner", "-i", path, "-o", "out.onnx", *flags]
    try:
        importlib.import_module(tool_seams.RUNNER).main()
    finally:
        sys.argv = arguments
    return onnx.load("out.onnx")


# --- config-exclusions ---
# `get_qdq_config` must exclude the nodes that the caller means, and no others. Upstream ignores any collection but a
# list. It also records the nodes that a function picks by their names, so picking one unnamed node excludes them all.


def _exclude_by_function(proceed: Any, call: Any) -> Any:
    """Return the configuration for a `nodes_to_exclude` that is a function.

    A configuration can only list node names and operator types. A node that shares its name with a quantized node is
    excluded by its type if possible. Otherwise this raises.
    """
    arguments = call.arguments
    source, excludes, op_types = (arguments[key] for key in ("model_input", "nodes_to_exclude", "op_types_to_quantize"))
    model = _graph_only(source)
    # Static quantization enters the branches of If nodes.
    nodes = [node for scope in (model.graph, *walk.branches(model.graph)) for node in scope.node]
    choices = [(node, excludes(model, node)) for node in nodes if not op_types or node.op_type in op_types]
    kept = [node for node, is_excluded in choices if not is_excluded]
    kept_types, quantizable = {node.op_type for node in kept}, static_op_types()
    kept_by_name = {node.name: node for node in kept if node.op_type in quantizable}
    names, whole_types = [], set()
    for node in (node for node, is_excluded in choices if is_excluded):
        if node.name not in kept_by_name:
            names.append(node.name)
        elif node.op_type not in kept_types:
            whole_types.add(node.op_type)
        elif node.op_type in quantizable:
            raise OrtQuantError(
                f"The {walk.describe(node)} cannot be excluded alone: the {walk.describe(kept_by_name[node.name])} has "
                "the same name, or neither has one. Give each node a name of its own first."
            )
    arguments.update(model_input=model, nodes_to_exclude=names)
    config = proceed(*call.args, **call.kwargs)
    if whole_types:
        config.op_types_to_quantize = [each for each in config.op_types_to_quantize if each not in whole_types]
    return config


def _exclude_exactly(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(proceed, *args, **kwargs)
    excluded = call.arguments["nodes_to_exclude"]
    if callable(excluded):
        return _exclude_by_function(proceed, call)
    if excluded is not None:
        call.arguments["nodes_to_exclude"] = [excluded] if isinstance(excluded, str) else list(excluded)
    return proceed(*call.args, **call.kwargs)


def _probe_exclusions() -> bool:
    source = _one_layer()
    return release_is(tool_seams.CONFIG_RELEASES) and not (
        seams.upstream().get_qdq_config(source, probing.Reader([]), nodes_to_exclude=("head",)).nodes_to_exclude
    )


CONFIG_EXCLUSIONS = Fix(
    name="config-exclusions",
    fault=(
        "`get_qdq_config` ignores a tuple or set of nodes to exclude, and excluding one unnamed node excludes them all."
    ),
    releases=tool_seams.CONFIG_RELEASES,
    probe=_probe_exclusions,
    cure=(Patch(tool_seams.QDQ_CONFIG, _exclude_exactly),),
)


# --- config-inner-operators ---
# `get_qdq_config` lists the operator types to quantize from the main graph alone. Those of If branches and local
# functions are added, so that they are quantized too.


def _add_inner_operators(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(proceed, *args, **kwargs)
    if call.arguments["op_types_to_quantize"]:
        return proceed(*args, **kwargs)
    source = call.arguments["model_input"]
    model = _graph_only(source)
    call.arguments["model_input"] = model
    config = proceed(*call.args, **call.kwargs)
    inner = [*called_nodes(model), *(node for branch in walk.branches(model.graph) for node in branch.node)]
    missing = {node.op_type for node in inner} & static_op_types() - {*config.op_types_to_quantize, "Cast"}
    if config.op_types_to_quantize:  # An empty list stands for all types.
        config.op_types_to_quantize += sorted(missing)
    return config


def _probe_inner_operators() -> bool:
    text = """g (float[2, 4] x, bool c) => (float[2, 4] y) { y = If(c) <
        then_branch = a () => (float[2, 4] u) { u = MatMul(x, w) },
        else_branch = b () => (float[2, 4] v) { v = Neg(x) }> }"""
    return release_is(tool_seams.CONFIG_RELEASES) and "MatMul" not in (
        seams.upstream().get_qdq_config(probing.model(text, w=(4, 4)), probing.Reader([])).op_types_to_quantize
    )


CONFIG_INNER_OPERATORS = Fix(
    name="config-inner-operators",
    fault="`get_qdq_config` overlooks the operators in If branches and local functions, which then stay float.",
    releases=tool_seams.CONFIG_RELEASES,
    probe=_probe_inner_operators,
    cure=(Patch(tool_seams.QDQ_CONFIG, _add_inner_operators),),
)


# --- config-misspelt-arguments ---
# `get_qdq_config` passes on only some keys of `calibrate_args`. Any other key gets a warning.

_CALIBRATE_ARGS = ("symmetric", "moving_average", "averaging_constant", "max_intermediate_outputs", "percentile")


def _warn_of_unknown_arguments(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    warn_of_unknown(
        "key in calibrate_args", bind(proceed, *args, **kwargs).arguments["calibrate_args"] or (), _CALIBRATE_ARGS
    )
    return proceed(*args, **kwargs)


def _probe_misspelt_arguments() -> bool:
    source = _one_layer()
    return release_is(tool_seams.CONFIG_RELEASES) and not probing.complains(
        lambda: seams.upstream().get_qdq_config(source, None, calibrate_args={"symetric": True}), "symetric"
    )


CONFIG_MISSPELT_ARGUMENTS = Fix(
    name="config-misspelt-arguments",
    kind=Kind.DIAGNOSIS,
    fault="`get_qdq_config` silently drops an unknown key of `calibrate_args`.",
    releases=tool_seams.CONFIG_RELEASES,
    probe=_probe_misspelt_arguments,
    cure=(Patch(tool_seams.QDQ_CONFIG, _warn_of_unknown_arguments),),
    relies_on=(seams.QUANTIZER.only("get_qdq_config"),),
    fallback=(),
)


# --- override-numbers ---
# A tensor override may hold plain numbers, as its documentation says. Upstream works only with arrays of the tensor's
# own type, so the numbers are converted.

_INTEGER_RANGES: dict[int, tuple[float, float]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.INT8: (-128, 127),
    TensorProto.INT16: (-32768, 32767),
    TensorProto.UINT4: (0, 15),
    TensorProto.UINT8: (0, 255),
    TensorProto.UINT16: (0, 65535),
}


def _as_arrays(entry: Any, dtype: Any, is_weight: bool) -> Any:
    """Return a copy of an override in which the numbers are scalar arrays of the types that upstream needs."""
    if not isinstance(entry, dict):
        return entry
    result = dict(entry)
    for key in entry.keys() & {"scale", "zero_point", "rmin", "rmax"}:
        value = np.asarray(entry[key])
        if value.size != 1 or value.dtype.kind not in "iuf":
            continue
        if key == "zero_point":
            result[key] = value.reshape(())
        elif not is_weight or (key == "scale" and value.dtype not in (np.float32, np.float16)):
            result[key] = value.astype(dtype).reshape(())
    if "convert" in entry:
        result["convert"] = _as_arrays(entry["convert"], dtype, is_weight)
    return result


def _require_zero_point_within(name: str, entry: Any, default_type: int) -> None:
    """Raise if the zero point of an override is outside the range of its quantized type."""
    if not isinstance(entry, dict):
        return
    low, high = _INTEGER_RANGES.get(getattr(entry.get("quant_type"), "tensor_type", default_type), (-np.inf, np.inf))
    value = entry.get("zero_point")
    if isinstance(value, np.ndarray) and value.size == 1 and not low <= value <= high:
        raise OrtQuantError(
            f"The override of {name!r} has the zero point {value}, but its type holds only {low} to {high}. "
            "Change the zero point, or give the override a `quant_type`."
        )
    _require_zero_point_within(name, entry.get("convert"), default_type)


def _convert_override_numbers(proceed: Any, quantizer: Any, *args: Any, **kwargs: Any) -> None:
    proceed(quantizer, *args, **kwargs)
    table = quantizer.tensor_quant_overrides
    if not table.overrides:
        return
    scopes = list(walk.graphs(quantizer.model.graph()))
    stored = {tensor.name: tensor.data_type for scope in scopes for tensor in scope.initializer}
    types = {name: v.type.tensor_type.elem_type for scope in scopes for name, v in walk.value_infos(scope).items()}
    table.overrides = dict(table.overrides)  # A copy, as the caller owns the original.
    for name, entries in table.overrides.items():
        if not isinstance(entries, list):
            continue
        kind = stored.get(name) or types.get(name)
        dtype = helper.tensor_dtype_to_np_dtype(kind) if kind in FLOAT_TYPES else np.float32
        table.overrides[name] = [_as_arrays(entry, dtype, name in stored) for entry in entries]
        if name in types and name not in stored and entries:  # A weight's type depends on the nodes that read it.
            _require_zero_point_within(name, table.overrides[name][0], quantizer.activation_qType)


def _probe_override_numbers() -> bool:
    source = _one_layer()
    overrides = {"x": [{"scale": 0.03125, "zero_point": 0}]}
    return probing.differs(source, probing.static(source, extra_options={"TensorQuantOverrides": overrides}))


OVERRIDE_NUMBERS = Fix(
    name="override-numbers",
    fault="A tensor override crashes on the plain numbers that its documentation asks for.",
    probe=_probe_override_numbers,
    cure=(Patch(seams.base("__init__"), _convert_override_numbers),),
)


# --- misspelt-overrides ---
# Upstream validates only the first tensor override, and never checks its keys. Here each override is checked, and an
# unknown tensor, an unknown key or an invalid combination gets a warning.

_OVERRIDE_KEYS = ("quant_type", "axis", "scale", "zero_point", "symmetric", "reduce_range", "rmin", "rmax", "convert")


def _validation_error(table: Any, name: str, quantizer: Any) -> str | None:
    """Return what upstream's validation says against one tensor's override, or None if it is valid."""
    alone = type(table)({name: table.overrides[name]})
    activation_type = next(
        (kind for kind in seams.upstream().QuantType if kind.tensor_type == quantizer.activation_qType), None
    )
    is_valid, complaint = alone.is_valid(quantizer.initializers, {name}, activation_type)
    return None if is_valid else f"{name!r} ({complaint})"


def _validate_overrides(proceed: Any, quantizer: Any, *args: Any, **kwargs: Any) -> None:
    proceed(quantizer, *args, **kwargs)
    table, model = quantizer.tensor_quant_overrides, quantizer.model.model
    if not table.overrides or model.producer_name == "onnx-quantizer":  # Upstream's wrapper of a subgraph.
        return
    known = Names.of_values(model.graph).taken
    warn_of_unknown("tensor in the overrides", table.overrides, known)
    entries = [entry for each in table.overrides.values() for entry in each if isinstance(entry, dict)]
    warn_of_unknown("key in the overrides", (key for entry in entries for key in entry), _OVERRIDE_KEYS)
    in_main_graph = (
        name for name in table.overrides if name in quantizer.initializers or name in quantizer.value_infos
    )
    if complaints := list(filter(None, (_validation_error(table, name, quantizer) for name in in_main_graph))):
        warn(f"These overrides are not valid, and may have no effect: {listing(complaints)}.")


def _probe_misspelt_overrides() -> bool:
    source = _one_layer()
    options = {"TensorQuantOverrides": {"x": [{"symmetric": True}], "logitz": [{"symmetric": True}]}}
    return not probing.complains(lambda: probing.static(source, extra_options=options), "logitz")


MISSPELT_OVERRIDES = Fix(
    name="misspelt-overrides",
    kind=Kind.DIAGNOSIS,
    fault="Only the first tensor override is validated, so a misspelt tensor name or key is silently ignored.",
    probe=_probe_misspelt_overrides,
    cure=(Patch(seams.base("__init__"), _validate_overrides),),
    relies_on=(seams.QUANTIZER.only("is_valid", "_is_valid_per_tensor", "_is_valid_per_channel"),),
    yields_to=seams.NODE_WRITERS,
    fallback=(),
)


# --- runner-samples ---
# The runner looks for samples in the model's folder, and crashes if the path has no folder part or the folder has no
# samples. The first case now works, and the second gets a clear error.


def _find_samples(proceed: Any, reader: Any, model_path: Any, *args: Any, **kwargs: Any) -> None:
    folder = Path(model_path).parent
    if os.path.isfile(model_path) and not any(folder.glob("test_data_set_*")):
        raise MissingFileError(
            f"There are no samples beside '{model_path}'. Save each in '{folder}' as test_data_set_N/input_0.pb, "
            "with one file for each input."
        )
    proceed(reader, model_path if os.path.dirname(model_path) else os.path.join(os.curdir, model_path), *args, **kwargs)


def _probe_runner_samples() -> bool:
    return has_runner() and probing.lacks(run_command(_one_layer(), path="in.onnx"), "QuantizeLinear")


RUNNER_SAMPLES = Fix(
    name="runner-samples",
    fault="`static_quantize_runner` crashes on a model in the current folder, or without samples beside it.",
    releases=tool_seams.RUNNER_RELEASES,
    probe=_probe_runner_samples,
    cure=(
        Patch(
            tool_seams.late(tool_seams.RUNNER, "OnnxModelCalibrationDataReader.__init__", "model_path"), _find_samples
        ),
    ),
)


# --- runner-axes ---
# Upstream leaves the axis of `--op_per_channel_axis` as a string. It is converted to a number.


def _parse_axes(proceed: Any) -> Any:
    arguments = proceed()
    try:
        arguments.op_per_channel_axis = [[op_type, int(axis)] for op_type, axis in arguments.op_per_channel_axis]
    except ValueError:
        raise OrtQuantError("--op_per_channel_axis takes an operator type and a number, such as `MatMul 1`.") from None
    return arguments


def _probe_runner_axes() -> bool:
    flags = "--per_channel", "--op_per_channel_axis", "MatMul", "1"
    return has_runner() and probing.differs(_one_layer(), run_command(_one_layer(), *flags))


RUNNER_AXES = Fix(
    name="runner-axes",
    fault="`static_quantize_runner` crashes on `--op_per_channel_axis`.",
    releases=tool_seams.RUNNER_RELEASES,
    probe=_probe_runner_axes,
    cure=(Patch(tool_seams.late(tool_seams.RUNNER, "parse_arguments"), _parse_axes),),
)


# --- runner-overrides ---
# The runner's JSON file of overrides may hold every kind of override. A `quant_type` is given by name, such as
# "QUInt16".


def _quant_type(text: object) -> Any:
    by_name = {kind.name.lower(): kind for kind in seams.upstream().QuantType}
    if (kind := by_name.get(str(text).lower().removeprefix("quanttype."))) is None:
        raise OrtQuantError(f"An override has the unknown quant_type {text!r}. Use one of {', '.join(by_name)}.")
    return kind


def _as_float32(value: Any) -> Any:
    return np.array(value, np.float32)


def _override_from_json(entry: dict[str, Any]) -> dict[str, Any]:
    """Convert the JSON values of one override to the types that the quantizer takes."""
    readers: dict[str, Any] = dict.fromkeys(("scale", "rmin", "rmax"), _as_float32)
    readers.update(zero_point=np.array, quant_type=_quant_type, convert=_override_from_json, recv_nodes=set)
    return {key: readers[key](value) if key in readers else value for key, value in entry.items()}


def _read_overrides(_proceed: Any, file: Any) -> dict[str, list[dict[str, Any]]]:
    table = json.loads(Path(file).read_bytes()) if file else {}
    lists = table.values() if isinstance(table, dict) else [None]
    if not all(isinstance(each, list) and all(isinstance(entry, dict) for entry in each) for each in lists):
        example = '{"x": [{"scale": 0.1, "zero_point": 128}]}'
        raise OrtQuantError(f"'{file}' must give each tensor a list of overrides, as in {example}.")
    return {name: [_override_from_json(entry) for entry in entries] for name, entries in table.items()}


def _probe_runner_overrides() -> bool:
    Path("overrides.json").write_text('{"x": [{"symmetric": true}]}', "utf-8")
    flags = "--tensor_quant_overrides", "overrides.json"
    return has_runner() and probing.differs(_one_layer(), run_command(_one_layer(), *flags))


RUNNER_OVERRIDES = Fix(
    name="runner-overrides",
    fault="`static_quantize_runner` crashes on any tensor override other than a scale with a zero point.",
    releases=tool_seams.RUNNER_RELEASES,
    probe=_probe_runner_overrides,
    cure=(
        Patch(tool_seams.late(tool_seams.RUNNER, "get_tensor_quant_overrides", "file"), _read_overrides, replaces=True),
    ),
    fallback=(),
)
