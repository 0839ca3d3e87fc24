"""A tensor override takes plain numbers, as its documentation says. Upstream needs arrays of the tensor's own type."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES

_LEVELS: dict[int, tuple[float, float]] = {
    TensorProto.INT4: (-8, 7),
    TensorProto.INT8: (-128, 127),
    TensorProto.INT16: (-32768, 32767),
    TensorProto.UINT4: (0, 15),
    TensorProto.UINT8: (0, 255),
    TensorProto.UINT16: (0, 65535),
}


def _as_arrays(entry: Any, dtype: Any, is_weight: bool) -> Any:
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
    if not isinstance(entry, dict):
        return
    low, high = _LEVELS.get(getattr(entry.get("quant_type"), "tensor_type", default_type), (-np.inf, np.inf))
    value = entry.get("zero_point")
    if isinstance(value, np.ndarray) and value.size == 1 and not low <= value <= high:
        raise OrtQuantError(
            f"The override of {name!r} has the zero point {value}, but its type holds only {low} to {high}. "
            "Change the zero point, or give the override a `quant_type`."
        )
    _require_zero_point_within(name, entry.get("convert"), default_type)


def _construct(proceed: Any, quantizer: Any, *args: Any, **kwargs: Any) -> None:
    proceed(quantizer, *args, **kwargs)
    table = quantizer.tensor_quant_overrides
    if not table.overrides:
        return
    scopes = list(walk.graphs(quantizer.model.graph()))
    stored = {tensor.name: tensor.data_type for scope in scopes for tensor in scope.initializer}
    types = {name: v.type.tensor_type.elem_type for scope in scopes for name, v in walk.value_infos(scope).items()}
    table.overrides = dict(table.overrides)  # It is the caller's.
    for name, entries in table.overrides.items():
        if not isinstance(entries, list):
            continue
        kind = stored.get(name) or types.get(name)
        dtype = helper.tensor_dtype_to_np_dtype(kind) if kind in FLOAT_TYPES else np.float32
        table.overrides[name] = [_as_arrays(entry, dtype, name in stored) for entry in entries]
        if name in types and name not in stored and entries:  # A weight's type depends on the nodes that read it.
            _require_zero_point_within(name, table.overrides[name][0], quantizer.activation_qType)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    overrides = {"x": [{"scale": 0.03125, "zero_point": 0}]}
    return probing.differs(source, probing.static(source, extra_options={"TensorQuantOverrides": overrides}))


FIX = Fix(
    name="override-numbers",
    kind=Kind.CORRECTNESS,
    fault="A tensor override crashes on the plain numbers that its documentation asks for.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Patch(seams.base("__init__"), _construct),),
)
