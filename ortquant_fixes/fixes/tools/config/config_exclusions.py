"""`get_qdq_config` excludes the nodes that the caller means, and no others.

It ignores any collection but a list. And it records the choices of a function by name, so that one unnamed node stands
for all of them.
"""

from __future__ import annotations

from typing import Any

import onnx
from onnx import ModelProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.request import static_op_types
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.patching.selection import bind
from ortquant_fixes.runtime.release import release_is


def _by_function(proceed: Any, call: Any) -> Any:
    arguments = call.arguments
    source, excludes, op_types = (arguments[key] for key in ("model_input", "nodes_to_exclude", "op_types_to_quantize"))
    model = source if isinstance(source, ModelProto) else onnx.load_model(source, load_external_data=False)
    # Static quantization enters the branches of If nodes.
    nodes = [node for scope in (model.graph, *walk.branches(model.graph)) for node in scope.node]
    choices = [(node, excludes(model, node)) for node in nodes if not op_types or node.op_type in op_types]
    kept = [node for node, is_excluded in choices if not is_excluded]
    kept_types, quantizable = {node.op_type for node in kept}, static_op_types()
    namesakes = {node.name: node for node in kept if node.op_type in quantizable}
    names, whole_types = [], set()
    for node in (node for node, is_excluded in choices if is_excluded):
        if node.name not in namesakes:
            names.append(node.name)
        elif node.op_type not in kept_types:
            whole_types.add(node.op_type)
        elif node.op_type in quantizable:
            raise OrtQuantError(
                f"The {walk.describe(node)} cannot be excluded alone: the {walk.describe(namesakes[node.name])} has "
                "the same name, or neither has one. Give each node a name of its own first."
            )
    arguments.update(model_input=model, nodes_to_exclude=names)
    config = proceed(*call.args, **call.kwargs)
    if whole_types:
        config.op_types_to_quantize = [each for each in config.op_types_to_quantize if each not in whole_types]
    return config


def _configure(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    call = bind(proceed, *args, **kwargs)
    excluded = call.arguments["nodes_to_exclude"]
    if callable(excluded):
        return _by_function(proceed, call)
    if excluded is not None:
        call.arguments["nodes_to_exclude"] = [excluded] if isinstance(excluded, str) else list(excluded)
    return proceed(*call.args, **call.kwargs)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    return release_is(seams.CONFIG_RELEASES) and not (
        probing.upstream().get_qdq_config(source, probing.Reader([]), nodes_to_exclude=("head",)).nodes_to_exclude
    )


FIX = Fix(
    name="config-exclusions",
    kind=Kind.CORRECTNESS,
    fault="`get_qdq_config` ignores a tuple or set of nodes to exclude, and excludes all unnamed nodes for one.",
    releases=seams.CONFIG_RELEASES,
    probe=_probe,
    cure=(Patch(seams.QDQ_CONFIG, _configure),),
)
