"""A preprocessed model takes the same inputs and gives the same outputs."""

from __future__ import annotations

from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.pipeline import AFTER, Run
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import remove_where
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.types import is_ranked
from ortquant_fixes.patching.fix import Fix, Step


def _restore(model: ModelProto, run: Run) -> ModelProto:
    graph, source = model.graph, run.source.graph
    required = {value.name for value in source.input} - {tensor.name for tensor in source.initializer}
    backed = {tensor.name for tensor in graph.initializer}
    # The optimizer leaves a folded initializer behind as an input, which callers would then have to feed.
    remove_where(graph.input, lambda value: value.name not in required and value.name not in backed)
    fit_ir_version(model)
    declared = {value.name: value for value in (*source.input, *source.output)}
    for value in (*graph.input, *graph.output):
        original = declared.get(value.name, value)
        if not is_ranked(value.type) and is_ranked(original.type):
            value.type.CopyFrom(original.type)
    for scope in walk.graphs(graph):  # The checker refuses an annotation without a type.
        remove_where(scope.value_info, lambda value: not value.HasField("type"))
    return model


def _probe() -> bool:
    text = "g (float[2, 4] x, float[4, 4] w) => (float[2, 4] y) { t = Transpose(w)  y = MatMul(x, t) }"
    source = probing.model(text, opset=11, ir_version=3, w=(4, 4))
    return probing.differs(source, probing.preprocessed(source))


MODEL_INPUTS = Fix(
    name="model-inputs",
    fault="An IR 3 model comes out of preprocessing invalid, or with new required inputs.",
    releases=">=1.16",
    probe=_probe,
    cure=(Step(AFTER, _restore),),
)
