"""Large weights wait in a scratch file while shape inference, optimization and calibration pass the graph around."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.files.opening import ON_LOAD
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.patching.fix import Fix, Step


def _set_aside(model: ModelProto, _label: str, weights: Weights) -> ModelProto:
    return weights.set_aside(model)


def _probe() -> bool:
    source = probing.model("g (float[1, 32] x) => (float[1, 32] y) { y = Add(x, w) }", w=np.ones((32, 32), "f"))
    source.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 32
    return probing.calls(lambda: probing.preprocessed(source), onnx.numpy_helper.to_array.__name__) > 0


FIX = Fix(
    name="weights-on-disk",
    fault="Speed: the weights are copied, saved and loaded again at each stage.",
    releases=">=1.16",
    probe=_probe,
    steps=(Step(ON_LOAD, _set_aside),),
    needs=("preprocess-files",),
)
