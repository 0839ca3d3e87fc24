"""Which types an operator takes and gives, from onnxruntime's schemas, as only those have its own operators."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, TensorProto
from onnxruntime.capi import _pybind_state

from ortquant_fixes.graph import walk

_FLOATS = {"tensor(float)": TensorProto.FLOAT, "tensor(float16)": TensorProto.FLOAT16}


class Slot(NamedTuple):
    """An input or output of a node. All those with the same `group` must have the same type."""

    position: int
    name: str
    group: str
    floats: frozenset[int]  # Which of float32 and float16 it may be.
    is_float: bool  # Whether it can be nothing else.


@functools.cache
def _schemas() -> dict[tuple[str, str], list[Any]]:
    found: dict[tuple[str, str], list[Any]] = {}
    for schema in sorted(_pybind_state.get_all_operator_schema(), key=lambda each: -each.since_version):
        found.setdefault((schema.domain, schema.name), []).append(schema)
    return found


def _slots(names: Any, parameters: Any) -> Iterator[Slot]:
    for position, name in enumerate(names if parameters else ()):
        parameter = parameters[min(position, len(parameters) - 1)]  # The last may repeat.
        if name and parameter.isHomogeneous:
            types = parameter.types
            floats = frozenset(kind for text, kind in _FLOATS.items() if text in types)
            yield Slot(position, name, parameter.typeStr, floats, bool(floats) and len(floats) == len(types))


def slots(model: ModelProto, node: NodeProto) -> tuple[list[Slot], list[Slot]]:
    """Those of the inputs and those of the outputs. An unknown operator has none."""
    domain = "" if node.domain in walk.DEFAULT_DOMAINS else node.domain
    version = (
        next((each.version for each in model.opset_import if each.domain == domain), None)
        if domain
        else walk.default_opset(model)
    )
    schema = next(
        (each for each in _schemas().get((domain, node.op_type), ()) if each.since_version <= (version or 1)), None
    )
    if schema is None:
        return [], []
    return list(_slots(node.input, schema.inputs)), list(_slots(node.output, schema.outputs))


def declared_types(scope: GraphProto) -> dict[str, int]:
    types = {name: value.type.tensor_type.elem_type for name, value in walk.value_infos(scope).items()}
    return {name: kind for name, kind in types.items() if kind} | {
        each.name: each.data_type for each in scope.initializer
    }
