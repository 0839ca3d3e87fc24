"""Subgraphs go on reading a tensor with its channels first, when the input or output of that name gets them last."""

from __future__ import annotations

from typing import Any

from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.qnn import calls
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.names import rename_values
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _update(proceed: Any, model: ModelProto, *args: Any, **kwargs: Any) -> None:
    graph, count = model.graph, len(model.graph.node)
    proceed(model, *args, **kwargs)
    inputs, channels_first = {value.name for value in graph.input}, {}
    for transpose in graph.node[count:]:
        (source,), (result,) = transpose.input, transpose.output
        channels_first.update({source: result} if source in inputs else {result: source})
    for node in graph.node:
        for subgraph in walk.subgraphs(node):
            if read := {name: channels_first[name] for name in walk.graph_captures(subgraph) if name in channels_first}:
                rename_values(subgraph, lambda name, read=read: read.get(name, name))  # type: ignore[misc]
                log_change(FIX, [walk.describe(node)])


def _probe() -> bool:
    text = """g (float[1, 2, 2] x) => (float[1, 2, 2] y) { top = ReduceMax<keepdims = 0>(x)  c = Equal(top, top)
        y = If(c) <then_branch = a () => (float[1, 2, 2] p) { p = Neg(x) },
                   else_branch = b () => (float[1, 2, 2] q) { q = Abs(x) }> }"""
    source = probing.model(text)
    result, x = calls.preprocessed(source, inputs_to_make_channel_last=["x"]), probing.samples(source)[0]["x"]
    return bool((probing.run(result, {"x": x.transpose(0, 2, 1).copy()})[0] != -x).any())


FIX = Fix(
    name="qnn-channel-last",
    kind=Kind.CORRECTNESS,
    fault="A subgraph reads an input or output that was made channel-last as if it had not been.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Patch(seams.late(seams.QNN, "update_io_to_channel_last", "model"), _update),),
)
