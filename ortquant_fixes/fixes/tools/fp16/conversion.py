"""The host around `convert_float_to_float16`.

It loads the model and infers its types, as upstream would. `PREPARE` steps then edit that model and the arguments,
upstream converts it in place, and `REPAIR` steps edit the result.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable
from typing import Any

import onnx
from onnx import ModelProto, NodeProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.names import Nicknames
from ortquant_fixes.graph.snapshot import observe_model
from ortquant_fixes.graph.weights import is_external
from ortquant_fixes.patching.fix import Host, Patch, Stage
from ortquant_fixes.patching.selection import bind, original_of, run_steps
from ortquant_fixes.runtime.sessions import load_error
from ortquant_fixes.storage.loading import load_with_data


class Conversion:
    def __init__(self, model: ModelProto, arguments: dict[str, Any], upstream: dict[str, Any]) -> None:
        self.model, self.arguments, self.nicknames = model, arguments, Nicknames(model.graph)
        self.state: dict[str, Any] = {}  # For what a fix carries from one stage to the next, under its name.
        op_types = arguments["op_block_list"]
        self.blocked_types = set(upstream["DEFAULT_OP_BLOCK_LIST"] if op_types is None else op_types)
        self.blocked_names = arguments["node_block_list"] = set(arguments["node_block_list"] or ())
        # Upstream keeps some inputs of these in float32.
        self.mixed_types = set(upstream["ALWAYS_FLOAT_INPUTS"])

    def is_blocked(self, node: NodeProto) -> bool:
        return node.op_type in self.blocked_types or node.name in self.blocked_names

    def gets_casts(self, node: NodeProto) -> bool:
        return self.is_blocked(node) or node.op_type in self.mixed_types

    def name(self, node: NodeProto) -> str:
        """A name that only this node has until the end of the conversion."""
        is_listed = node.name in self.blocked_names
        name = self.nicknames.give(node)
        if is_listed:
            self.blocked_names.add(name)
        return name


def _opened(source: Any, infers: bool) -> ModelProto:
    """A ModelProto is edited in place unless its types are inferred, as upstream does."""
    if isinstance(source, ModelProto):
        stored = (tensor for tensor, _ in walk.tensors(source) if tensor.data_type == onnx.TensorProto.FLOAT)
        if absent := next((tensor for tensor in stored if is_external(tensor) and not tensor.raw_data), None):
            raise OrtQuantError(
                f"The model lacks the external data of {absent.name!r}. Pass its path, or load its data."
            )
        return onnx.shape_inference.infer_shapes(source) if infers else source
    model = onnx.load(source, load_external_data=False)
    model = onnx.shape_inference.infer_shapes(model) if infers else model
    try:
        onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(source)))
    except onnx.checker.ValidationError:  # Newer releases of onnx refuse every link.
        return _opened(load_with_data(source), infers)
    return model


def _convert(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(proceed, *args, **kwargs)
    arguments = call.arguments
    if not isinstance(arguments["model"], (ModelProto, str, os.PathLike)):
        return proceed(*args, **kwargs)
    model = _opened(arguments["model"], not arguments["disable_shape_infer"])
    arguments.update(model=model, disable_shape_infer=True)
    conversion = Conversion(model, arguments, original_of(proceed).__globals__)
    try:
        run_steps(PREPARE, conversion)
        conversion.model = proceed(*call.args, **call.kwargs)
        run_steps(REPAIR, conversion)
    finally:
        conversion.nicknames.take_back(conversion.model.graph)
    return conversion.model


def converted(source: Any, **options: Any) -> ModelProto:
    """How probes call the converter."""
    return importlib.import_module(seams.FLOAT16).convert_float_to_float16(source, **options)  # type: ignore[no-any-return]


def is_unusable(result: ModelProto) -> bool:
    onnx.checker.check_model(result, full_check=True)
    return load_error(result.SerializeToString()) is not None


def _observe(conversion: Conversion) -> Callable[[Any], list[str]]:
    return observe_model(conversion.model)


CONVERSION = Host(
    "float16 conversion", (Patch(seams.late(seams.FLOAT16, "convert_float_to_float16", "model"), _convert),)
)
PREPARE = Stage[Callable[[Conversion], None]]("float16: prepare", CONVERSION, observer=_observe)
REPAIR = Stage[Callable[[Conversion], None]]("float16: repair", CONVERSION, observer=_observe)
