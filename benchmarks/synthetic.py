"""Seeded models that stress one cost each."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


def _stack(layers, layer, shape, samples):
    """A model that repeats a layer, and samples for it. `layer(add, x)` adds one layer and returns its output."""
    random, nodes, weights = np.random.default_rng(0), [], []

    def add(op_type, *inputs, **attributes):
        """Add a node. Each input is the name of a tensor, or the shape of a new weight."""
        names = []
        for value in inputs:
            if isinstance(value, tuple):  # The weight is scaled so that activations stay near 1.
                array = random.standard_normal(value, np.float32) / np.float32(np.prod(value[1:] or 9) * layers) ** 0.5
                weights.append(numpy_helper.from_array(array, f"weight.{len(weights)}"))
            names.append(weights[-1].name if isinstance(value, tuple) else value)
        nodes.append(helper.make_node(op_type, names, [f"value.{len(nodes)}"], f"node.{len(nodes)}", **attributes))
        return nodes[-1].output[0]

    last = "input"
    for _ in range(layers):
        last = layer(add, last)
    ends = [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape]) for name in ("input", last)]
    graph = helper.make_graph(nodes, "stack", ends[:1], ends[1:], weights)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return model, [{"input": random.standard_normal((1, *shape), np.float32)} for _ in range(samples)]


def residual(nodes, channels, side, samples):
    def block(add, x):
        return add("Add", x, add("Relu", add("Conv", x, (channels, channels, 3, 3), (channels,), pads=[1] * 4)))

    return _stack(nodes // 3, block, (channels, side, side), samples)


def feed_forward(layers, width, samples):
    def block(add, x):
        return add("Add", x, add("MatMul", add("Relu", add("MatMul", x, (width, 4 * width))), (4 * width, width)))

    return _stack(layers, block, (64, width), samples)
