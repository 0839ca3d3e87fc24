"""Nodes become a LayerNormalization only if they normalize the last axis, with a gain and a bias of its length."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.qnn import calls
from ortquant_fixes.fixes.tools.qnn.proposals import Proposal
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.constants import constant_tensor
from ortquant_fixes.graph.types import Dim, dims_of
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _axes(fusion: Any, mean: NodeProto) -> list[int]:
    """Empty when the node takes all axes, or computed ones."""
    if not (name := walk.operand(mean, 1)):
        return list(walk.attribute(mean, "axes", []))
    maker = next((node for node in fusion.model.nodes() if walk.is_op(node, "Constant") and name in node.output), None)
    tensor = fusion.model.get_initializer(name) if maker is None else constant_tensor(maker)
    return [] if tensor is None else list(weights.to_array(tensor).ravel())


def _dims(fusion: Any, name: str) -> list[Dim] | None:
    """Older releases infer no shapes before they fuse."""
    if "_ortquant_types" not in vars(fusion):
        inferred = onnx.shape_inference.infer_shapes(weights.outline(fusion.model.model, "elsewhere"))
        fusion._ortquant_types = walk.value_infos(inferred.graph)
    return dims_of(fusion._ortquant_types[name].type) if name in fusion._ortquant_types else None


def _is_the_same(fusion: Any, removed: list[NodeProto], fused: NodeProto) -> bool:
    gain, bias = (fusion.model.get_constant_value(name).size for name in fused.input[1:])
    dims = _dims(fusion, fused.input[0])
    width = dims[-1] if dims and isinstance(dims[-1], int) else max(gain, 2)
    last = [[-1], [len(dims) - 1]] if dims else [[-1]]
    means = (node for node in removed if node.op_type == "ReduceMean")
    return gain == bias == width and all(walk.attribute(m, "keepdims", 1) and _axes(fusion, m) in last for m in means)


def _fuse(proceed: Any, fusion: Any, *args: Any, **kwargs: Any) -> None:
    proposal = Proposal(fusion)
    proceed(fusion, *args, **kwargs)
    if proposal.added and not _is_the_same(fusion, proposal.removed, proposal.added[0]):
        log_change(FIX, [walk.describe(proposal.removed[0])])
        proposal.withdraw()


def _probe() -> bool:
    text = """g (float[2, 4, 8] x) => (float[2, 4, 8] y) <float two = {2}, float tiny = {0.00001}> {
        mean = ReduceMean<axes = [1]>(x)  centred = Sub(x, mean)  squares = Pow(centred, two)
        spread = ReduceMean<axes = [1]>(squares)  safe = Add(spread, tiny)  root = Sqrt(safe)
        unit = Div(centred, root)  scaled = Mul(unit, gain)  y = Add(scaled, bias) }"""
    source = probing.model(text, gain=(8,), bias=np.full(8, 0.1, np.float32))
    return probing.differs(source, calls.preprocessed(source, fuse_layernorm=True))


FIX = Fix(
    name="qnn-layer-norm",
    kind=Kind.CORRECTNESS,
    fault="A normalization over other axes than the last is fused into a LayerNormalization over the last.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Patch(seams.FUSE_LAYER_NORM, _fuse),),
)
