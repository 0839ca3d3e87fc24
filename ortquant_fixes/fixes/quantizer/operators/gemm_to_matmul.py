"""Dynamic quantization first turns Gemm into MatMul and Add. Here with free names, and safe for tied weights."""

from __future__ import annotations

from collections import ChainMap, Counter
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import remove_where, set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import release_is

Visible = ChainMap[str, tuple[TensorProto, GraphProto]]


def _is_plain(node: NodeProto) -> bool:
    settings = (("alpha", 1), ("beta", 1), ("transA", 0))
    return walk.is_op(node, "Gemm") and all(walk.attribute(node, name, plain) == plain for name, plain in settings)


class _Lowering:
    def __init__(self, graph: GraphProto) -> None:
        self.values, self.node_names = Names.of_values(graph), Names.of_nodes(graph)
        self.readers = Counter(name for node in walk.nodes(graph) for name in node.input)
        self.readers.update(value.name for scope in walk.graphs(graph) for value in scope.output)
        self.sources: dict[str, str] = {}
        self.replaced: list[tuple[GraphProto, TensorProto]] = []

    def lower(self, scope: GraphProto, outer: Visible) -> None:
        visible = outer.new_child({tensor.name: (tensor, scope) for tensor in scope.initializer})
        nodes: list[NodeProto] = []
        transposed: dict[str, str] = {}
        for node in scope.node:
            for subgraph in walk.subgraphs(node):
                self.lower(subgraph, visible)
            if not _is_plain(node):
                nodes.append(node)
                continue
            right, bias = node.input[1], walk.operand(node, 2)
            if walk.attribute(node, "transB", 0):
                if right not in transposed and right in visible:
                    transposed[right] = self._transposed_weight(scope, *visible[right])
                elif right not in transposed:
                    transposed[right] = self.values.fresh(f"{right}_Transposed")
                    nodes.append(self._node(node, "Transpose", [right], transposed[right]))
                right = transposed[right]
            is_tied = right != node.input[1] and self.readers[node.input[1]] > 1
            if is_tied or f"{node.output[0]}_MatMul" in self.values.taken:
                log_change(GEMM_TO_MATMUL, [walk.describe(node)])
            product = self.values.fresh(f"{node.output[0]}_MatMul") if bias else node.output[0]
            nodes.append(self._node(node, "MatMul", [node.input[0], right], product))
            if bias:
                nodes.append(self._node(node, "Add", [product, bias], node.output[0]))
        set_nodes(scope, nodes)

    def _node(self, gemm: NodeProto, op_type: str, inputs: list[str], output: str) -> NodeProto:
        return helper.make_node(
            op_type, inputs, [output], gemm.name and self.node_names.fresh(f"{gemm.name}_{op_type}")
        )

    def _transposed_weight(self, scope: GraphProto, tensor: TensorProto, home: GraphProto) -> str:
        name = tensor.name
        if release_is("<1.32") and self.readers[name] == 1:  # These releases transpose it under its own name.
            self.replaced.append((home, tensor))
        else:
            name, home = self.values.fresh(f"{name}_Transposed"), scope
            self.sources[name] = tensor.name
        home.initializer.append(weights.from_array(weights.to_array(tensor).T, name))
        return str(name)


def _lower(_proceed: Any, wrapper: Any) -> dict[str, str]:
    """Return the source of each transposed copy, by which upstream carries overrides over."""
    graph = wrapper.model.graph
    if not any(map(_is_plain, walk.nodes(graph))):
        return {}
    lowering = _Lowering(graph)
    lowering.lower(graph, ChainMap())
    old, names = {id(tensor) for _, tensor in lowering.replaced}, {tensor.name for _, tensor in lowering.replaced}
    for scope in {id(home): home for home, _ in lowering.replaced}.values():
        remove_where(scope.initializer, lambda tensor: id(tensor) in old)
        remove_where(scope.input, lambda value: value.name in names)
        remove_where(scope.value_info, lambda value: value.name in names)
    fit_ir_version(wrapper.model)
    return lowering.sources


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { y_MatMul = Tanh(x)  y = Gemm(y_MatMul, w, b) }"
    source = probing.model(text, w=(4, 4), b=(4,))
    return probing.differs(source, probing.dynamic(source))


GEMM_TO_MATMUL = Fix(
    name="gemm-to-matmul",
    fault="Turning Gemm into MatMul overwrites what the model already has: a name, or a tied weight.",
    probe=_probe,
    cure=(Patch(seams.GEMM_LOWERING, _lower, replaces=True),),
)
