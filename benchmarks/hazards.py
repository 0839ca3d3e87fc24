"""Models in which every layer needs the same repair, to show how that repair's time grows with the graph."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

WIDTH = 4


class Chain:
    """Layers in a row. Each activation is [batch, WIDTH] and stays near 1."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.nodes, self.weights, self.functions, self.options = [], [], [], {}
        self.count, self.opset, self.ir_version, self.dtype = 0, 17, 8, np.float32
        self.matrix, self.bias = self.weight(WIDTH, WIDTH), self.weight(WIDTH)

    def constant(self, values):
        self.weights.append(numpy_helper.from_array(np.asarray(values), f"weight.{len(self.weights)}."))
        return self.weights[-1].name

    def weight(self, *shape, scale=0.5):
        return self.constant((self.random.standard_normal(shape) * scale).astype(self.dtype))

    def op(self, op_type, *inputs, output=None, **attributes):
        self.count += 1
        output = output or f"value.{self.count}."
        self.nodes.append(helper.make_node(op_type, inputs, [output], f"node.{self.count}.", **attributes))
        return output

    def dense(self, x, matrix=None, bias=None, **attributes):
        operands = matrix or self.weight(WIDTH, WIDTH), bias or self.weight(WIDTH)
        return self.op("Tanh", self.op("Gemm", x, *operands, **attributes))

    def value(self, name):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype)), ["batch", WIDTH]
        )

    def branch(self, condition, x):
        def body(op_type, *inputs):
            result = self.op(op_type, *inputs)
            return helper.make_graph([self.nodes.pop()], "branch", [], [self.value(result)])

        return self.op("If", condition, then_branch=body("MatMul", x, self.matrix), else_branch=body("Neg", x))


def shared_bias(chain, x):
    return chain.dense(x, bias=chain.bias)


def tied_weight(chain, x):
    chain.options["per_channel"] = True
    return chain.dense(chain.dense(x, chain.matrix), chain.matrix, transB=1)


def name_clashes(chain, x):
    x = chain.dense(x)
    return chain.op("Neg", x, output=f"{x}_scale")


def no_node_names(chain, x):
    x = chain.dense(x)
    for node in chain.nodes[-2:]:
        node.ClearField("name")
    return x


def one_node_name(chain, x):
    x = chain.dense(x)
    for node in chain.nodes[-2:]:
        node.name = "layer"
    return x


def unsorted(chain, x):
    x = chain.dense(x)
    chain.nodes[:0] = [chain.nodes.pop(), chain.nodes.pop()]
    return x


def constant_weights(chain, x):
    chain.options.update(per_channel=True, preprocess=None)
    chain.weight(WIDTH, WIDTH)
    return chain.dense(x, chain.op("Identity", chain.op("Constant", value=chain.weights[-1])))


def gemm_factors(chain, x):
    chain.options["per_channel"] = True
    return chain.dense(x, bias=chain.weight(1, WIDTH), alpha=0.5, beta=2.0)


def saturating_bias(chain, x):
    return chain.dense(x, chain.weight(WIDTH, WIDTH, scale=1e-9))


def clamps(chain, x):
    return chain.op("Clip", chain.dense(x), *(chain.constant(np.float32(bound)) for bound in (0.25, 1)))


def masks(chain, x):
    mask = chain.constant(np.float32([-3.4e38, 0, 0, 0]))
    return chain.op("Softmax", chain.op("Add", chain.dense(x), mask))


def branches(chain, x):
    chain.options["extra_options"] = {"EnableSubgraph": True}
    total = chain.op("ReduceSum", x, keepdims=0)
    return chain.branch(chain.op("Greater", total, chain.constant(np.float32(0))), chain.dense(x))


def functions(chain, x):
    if not chain.functions:
        body = [helper.make_node("MatMul", ["a", "b"], ["c"]), helper.make_node("Tanh", ["c"], ["d"])]
        opsets = [helper.make_opsetid("", chain.opset)]
        chain.functions.append(helper.make_function("local", "Dense", ["a", "b"], ["d"], body, opsets))
    chain.count += 1
    chain.options["preprocess"] = None
    x = chain.op("Dense", x, chain.weight(WIDTH, WIDTH), domain="local")
    if chain.count % 4 == 0:
        chain.options.setdefault("nodes_to_exclude", []).append(chain.nodes[-1].name)
    return x


def untyped_tensors(chain, x):
    chain.options["preprocess"] = None
    return chain.op("Gelu", chain.dense(x), domain="com.microsoft")


def old_opset(chain, x):
    chain.opset, chain.ir_version, chain.options["per_channel"] = 9, 3, True
    return chain.dense(x)


def half_precision(chain, x):
    chain.dtype = np.float16
    return chain.dense(x)


def computed_shapes(chain, x):
    batch = chain.op("Gather", chain.op("Shape", x), chain.constant([0]))
    return chain.op("Reshape", chain.dense(x), chain.op("Concat", batch, chain.constant([-1]), axis=0))


def unknown_sizes(chain, x):
    rows = chain.op("Compress", x, chain.constant([True]), axis=0)
    return chain.op("Add", chain.dense(x), rows)


def one_tensor_read_by_all(chain, x):
    chain.options["extra_options"] = {"DedicatedQDQPair": True}
    return chain.op("Add", x, chain.op("MatMul", "input", chain.weight(WIDTH, WIDTH)))


def listed_nodes(chain, x):
    x = chain.dense(chain.dense(x))
    chain.options.setdefault("nodes_to_exclude", []).append(chain.nodes[-2].name)
    overrides = chain.options.setdefault("extra_options", {}).setdefault("TensorQuantOverrides", {})
    overrides[chain.weights[-4].name] = [{"reduce_range": True}]
    return x


LAYERS = {
    layer.__name__.replace("_", "-"): layer
    for layer in (
        *(shared_bias, tied_weight, name_clashes, no_node_names, one_node_name, unsorted, constant_weights),
        *(gemm_factors, saturating_bias, clamps, masks, branches, functions, untyped_tensors, old_opset),
        *(half_precision, computed_shapes, unknown_sizes, one_tensor_read_by_all, listed_nodes),
    )
}


def build(name, nodes):
    """The model, its samples and its options. `preprocess` is None where the optimizer would remove the hazard."""
    chain, last = Chain(), "input"
    while chain.count < nodes:
        last = LAYERS[name](chain, last)
    inputs = [chain.value("input")]
    if chain.ir_version < 4:
        inputs += [helper.make_tensor_value_info(each.name, TensorProto.FLOAT, each.dims) for each in chain.weights]
    graph = helper.make_graph(chain.nodes, name, inputs, [chain.value(last)], chain.weights)
    domains = sorted({node.domain for node in chain.nodes} - {""})
    opsets = [helper.make_opsetid("", chain.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    model = helper.make_model(graph, ir_version=chain.ir_version, opset_imports=opsets, functions=chain.functions)
    feeds = [{"input": chain.random.standard_normal((2, WIDTH)).astype(chain.dtype)} for _ in range(8)]
    return model, feeds, chain.options
