"""`get_qdq_config` lists the operator types of If branches and local functions too, so that these are quantized."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.request import static_op_types
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.functions import called_nodes
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.patching.selection import bind
from ortquant_fixes.runtime.release import release_is


def _configure(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(proceed, *args, **kwargs)
    if call.arguments["op_types_to_quantize"]:
        return proceed(*args, **kwargs)
    source = call.arguments["model_input"]
    model = source if isinstance(source, ModelProto) else onnx.load_model(source, load_external_data=False)
    call.arguments["model_input"] = model
    config = proceed(*call.args, **call.kwargs)
    inner = [*called_nodes(model), *(node for branch in walk.branches(model.graph) for node in branch.node)]
    missing = {node.op_type for node in inner} & static_op_types() - {*config.op_types_to_quantize, "Cast"}
    if config.op_types_to_quantize:  # An empty list stands for all types.
        config.op_types_to_quantize += sorted(missing)
    return config


def _probe() -> bool:
    text = """g (float[2, 4] x, bool c) => (float[2, 4] y) { y = If(c) <
        then_branch = a () => (float[2, 4] u) { u = MatMul(x, w) },
        else_branch = b () => (float[2, 4] v) { v = Neg(x) }> }"""
    return release_is(seams.CONFIG_RELEASES) and "MatMul" not in (
        probing.upstream().get_qdq_config(probing.model(text, w=(4, 4)), probing.Reader([])).op_types_to_quantize
    )


FIX = Fix(
    name="config-inner-operators",
    kind=Kind.CORRECTNESS,
    fault="`get_qdq_config` overlooks the operators in If branches and local functions, which then stay float.",
    releases=seams.CONFIG_RELEASES,
    probe=_probe,
    cure=(Patch(seams.QDQ_CONFIG, _configure),),
)
