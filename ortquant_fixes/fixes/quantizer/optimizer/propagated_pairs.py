"""From opset 21 on, write out the int8 Q/DQ pairs that onnxruntime would add after nodes that only move values.

The optimizer marks its own pairs as int8, later turns their zero points into uint8, and fails on the mismatch.
"""

from __future__ import annotations

from onnx import ModelProto, TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.planner import MAKE_LOADABLE
from ortquant_fixes.fixes.quantizer.optimizer.explicit_pairs import write_pairs
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Step


def _write_pairs(model: ModelProto) -> bool:
    if (walk.default_opset(model) or 0) < 21:
        return False
    return write_pairs(model, lambda _name, element_type: element_type == TensorProto.INT8)


def _probe() -> bool:
    text = """g (float[2, 8] x) => (float[4, 4] y) <int64[2] s = {4, 4}> {
        h = Sigmoid(x)  d = Dropout(h)  y = Reshape(d, s) }"""
    source = probing.model(text, 21, 10)
    result = probing.static(source, reduce_range=True)
    return probing.differs(source, result, optimize=True) or probing.lacks(result, "QuantizeLinear")


PROPAGATED_PAIRS = Fix(
    name="propagated-pairs",
    fault="An int8 QDQ model of opset 21 does not load in a default session.",
    releases=">=1.27",
    probe=_probe,
    cure=(Step(MAKE_LOADABLE, _write_pairs),),
    needs=("default-session",),
)
