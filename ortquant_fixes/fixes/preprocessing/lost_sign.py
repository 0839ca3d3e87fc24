"""A DequantizeLinear of signed integers gets its zero point spelt out, where a node that moves values follows it.

The optimizer carries the scale across that node, and without a zero point takes the values for unsigned.
"""

from __future__ import annotations

import math

import numpy as np
from onnx import ModelProto, TensorProto, helper, shape_inference

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.pipeline import BEFORE, Run
from ortquant_fixes.fixes.hosts.request import Request
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.qdq import Pairs
from ortquant_fixes.patching.fix import Fix, Step

_CROSSED = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "MaxPool")
_SIGNED = (TensorProto.INT8, TensorProto.INT16)


def _add_zero_points(model: ModelProto, _request: Request | None = None) -> bool:
    nodes = list(walk.nodes(model.graph))
    bare = [node for node in nodes if node.op_type == "DequantizeLinear" and not walk.operand(node, 2)]
    crossing = (node.input[0] for node in nodes if bare and node.op_type in _CROSSED)
    moved = dataflow.upstream(nodes, crossing, {"Identity", "Dropout"})
    if not (bare := [node for node in bare if node.output[0] in moved]):
        return False
    inferred, names = shape_inference.infer_shapes(model).graph, Names.of_values(model.graph)
    constants = Pairs(inferred).constants
    types = walk.element_types(inferred) | {name: tensor.data_type for name, tensor in constants.items()}
    for node in bare:
        scale, element_type = constants.get(node.input[1]), types.get(node.input[0])
        if element_type in _SIGNED and scale is not None and math.prod(scale.dims) == 1:
            node.input[2:] = [names.fresh(f"{node.output[0]}_zero_point")]
            model.graph.initializer.append(helper.make_tensor(node.input[2], element_type, scale.dims, [0]))
    return False


def _add_for_optimizer(model: ModelProto, run: Run) -> None:
    if not run.options["skip_optimization"]:
        _add_zero_points(model)


def _probe() -> bool:
    text = """g (float[2, 4] x) => (float[2, 4] y) <float scale = {0.1}> {
        f = DequantizeLinear(stored, scale)  w = Transpose(f)  y = MatMul(x, w) }"""
    source = probing.model(text, stored=np.arange(-8, 8, dtype=np.int8).reshape(4, 4))
    return probing.differs(source, probing.preprocessed(source))


LOST_SIGN = Fix(
    name="lost-sign",
    fault="The optimizer turns the negative values of an int8 tensor without a zero point into 0.",
    releases=">=1.16,<1.28",
    probe=_probe,
    cure=(Step(BEFORE, _add_for_optimizer), Step(REWRITE, _add_zero_points)),
)
