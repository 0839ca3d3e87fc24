"""A sparse initializer is made dense, as the quantizer looks for weights only among the dense ones."""

from __future__ import annotations

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.request import Request
from ortquant_fixes.graph.constants import densify_initializers
from ortquant_fixes.patching.fix import Fix, Step


def _densify(model: ModelProto, _request: Request) -> bool:
    return densify_initializers(model.graph)


def _probe() -> bool:
    source = probing.model("g (float[1, 2] x) => (float[1, 2] y) { y = MatMul(x, w) }")
    values, indices = (
        numpy_helper.from_array(np.ones(2, np.float32), "w"),
        numpy_helper.from_array(np.array([0, 3], np.int64)),
    )
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    return probing.lacks(probing.dynamic(source), "MatMulInteger")


SPARSE_WEIGHTS = Fix(
    name="sparse-weights",
    fault="A sparse initializer crashes the quantizer.",
    probe=_probe,
    cure=(Step(REWRITE, _densify),),
)
