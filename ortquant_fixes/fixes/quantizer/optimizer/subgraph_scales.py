"""A subgraph gets its own copies of the scales that it dequantizes with. onnxruntime's optimizer looks only there."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial

from onnx import GraphProto, ModelProto, TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.planner import MAKE_LOADABLE
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Step


def _copy_inward(is_needed: Callable[[GraphProto], Container[str]], model: ModelProto) -> bool:
    """`is_needed` gets a subgraph, and returns the names that it must hold itself."""
    names, changed = Names.of_values(model.graph), False

    def visit(scope: GraphProto, outer: dict[str, TensorProto]) -> None:
        nonlocal changed
        own, copies = walk.defined_names(scope), dict[str, str]()
        needed = is_needed(scope)
        for node in scope.node:
            for slot, name in enumerate(node.input):
                if node.op_type == "DequantizeLinear" and name in needed and name in outer and name not in own:
                    if name not in copies:
                        scope.initializer.append(outer[name])
                        scope.initializer[-1].name = copies[name] = names.fresh(name)
                    node.input[slot], changed = copies[name], True
        if subgraphs := [subgraph for node in scope.node for subgraph in walk.subgraphs(node)]:
            visible = outer | {tensor.name: tensor for tensor in scope.initializer}
            for subgraph in subgraphs:
                visit(subgraph, visible)

    visit(model.graph, {})
    return changed


def _scales(scope: GraphProto) -> set[str]:
    return {name for node in scope.node if node.op_type == "DequantizeLinear" for name in node.input[1:]}


def _weights_of_float_matmuls(scope: GraphProto) -> set[str]:
    """The optimizer repacks these. They occur where one branch is quantized, and another that shares them is not."""
    integers = {node.output[0]: node.input[0] for node in scope.node if node.op_type == "DequantizeLinear"}
    products = (node for node in scope.node if node.op_type in ("MatMul", "Gemm") and node.input[0] not in integers)
    return {integers[node.input[1]] for node in products if node.input[1] in integers}


def _probe() -> bool:
    branch = """() => (float[2, 64] {0}) {{
        e = Gather(table, ids)  h = MatMul(e, w)  t = Transpose(table)  {0} = MatMul(h, t) }}"""
    text = f"""g (float[1] x) => (float[2, 64] y) <int64[2] ids = {{1, 2}}> {{ c = Cast<to = 9>(x)
        y = If(c) <then_branch = a {branch.format("u")}, else_branch = b {branch.format("v")}> }}"""
    source = probing.model(text, table=(64, 32), w=(32, 32))
    result = probing.dynamic(source, extra_options={"EnableSubgraph": True})
    return probing.differs(source, result, optimize=True) or any(t.name == "table" for t in result.graph.initializer)


SUBGRAPH_SCALES = Fix(
    name="subgraph-scales",
    fault="A decoder whose branches share a tied embedding does not load in a default session.",
    releases=">=1.25",
    probe=_probe,
    cure=(
        Step(MAKE_LOADABLE, partial(_copy_inward, _scales)),
        Step(MAKE_LOADABLE, partial(_copy_inward, _weights_of_float_matmuls)),
    ),
    needs=("default-session",),
    report="microsoft/onnxruntime#28306",
)
