"""Keep the large weights on disk during preprocessing.

Symbolic shape inference copies its model for each subgraph and each pass, and decodes weights whose values it never
needs. With this fix it gets a model in which large initializers are only references to a file.
"""

from __future__ import annotations

import numpy as np
import onnx

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts import shape_loop
from ortquant_fixes.fixes.hosts.pipeline import WEIGHTS_STAY_ON_DISK
from ortquant_fixes.patching.fix import Fix, Kind, Step


def _probe() -> bool:
    source = probing.model("g (float[1, 32] x) => (float[1, 32] y) { y = Add(x, w) }", w=np.ones((32, 32), "f"))
    source.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 32
    return probing.calls(lambda: probing.preprocessed(source), onnx.numpy_helper.to_array.__name__) > 0


PREPROCESS_WEIGHTS = Fix(
    name="preprocess-weights",
    kind=Kind.SPEED,
    fault="Shape inference copies and decodes weights that it has no use for.",
    releases=">=1.16",
    probe=_probe,
    cure=(
        Step(WEIGHTS_STAY_ON_DISK, lambda _run: True),
        shape_loop.LIGHT_MODELS,
    ),
    relies_on=(seams.SHAPES, seams.PREPROCESSING),
    needs=("preprocess-stages",),
)
