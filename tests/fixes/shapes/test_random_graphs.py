"""Random graphs with symbolic sizes: every annotation must hold in a real run."""

import numpy as np
import onnx
from hypothesis import given, note
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference
from support import false_annotations, run

INPUTS = {"a": ["N", "M", 4], "b": ["M", 1], "c": ["K", 4], "d": [2, 3, 4], "e": [1, 2, "M", "K"]}
SIZES = [{"N": 1, "M": 3, "K": 3}, {"N": 2, "M": 5, "K": 1}, {"N": 3, "M": 1, "K": 6}]
FEEDS = [
    {
        name: np.random.default_rng(0).standard_normal([sizes.get(d, d) for d in dims]).astype("f")
        for name, dims in INPUTS.items()
    }
    for sizes in SIZES
]


class Builder:
    def __init__(self, random):
        self.random, self.nodes, self.initializers = random, [], []
        self.ranks = {name: len(dims) for name, dims in INPUTS.items()}

    def model(self, outputs):
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, dims) for name, dims in INPUTS.items()]
        graph = helper.make_graph(
            self.nodes, "g", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], self.initializers
        )
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])

    def op(self, kind, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[self.random.randrange(outputs)]

    def constant(self, value, dtype=np.int64):
        array = np.array(value, dtype)
        if self.random.random() < 0.3:
            return self.op("Constant", value=numpy_helper.from_array(array))
        self.initializers.append(numpy_helper.from_array(array, f"k{len(self.initializers)}"))
        return self.initializers[-1].name

    def tensor(self):
        return self.random.choice(list(self.ranks)[-7:])

    def size(self, depth=2):
        """An int64 vector of one element."""
        pick, name = self.random.choice, self.tensor()
        kind = pick(["number", "dim", "dim"] + ["arithmetic", "float", "choice"] * bool(depth))
        if kind == "number":
            return self.constant([pick([1, 2, 3, 4])])
        if kind == "dim":
            return self.op("Gather", self.op("Shape", name), self.constant([pick([0, -1])]))
        if kind == "arithmetic":
            return self.op(pick(["Add", "Mul", "Div", "Max", "Min", "Sub"]), self.size(depth - 1), self.size(0))
        if kind == "choice":
            return self.op("Where", self.op("Equal", self.size(0), self.size(0)), self.size(0), self.size(0))
        wide = self.op("Cast", self.size(0), to=TensorProto.FLOAT)
        scaled = self.op(pick(["Mul", "Div", "Add"]), wide, self.constant([pick([0.5, 1.5, 2])], np.float32))
        return self.op("Cast", scaled, to=TensorProto.INT64)

    def sizes(self, count):
        return self.op("Concat", *(self.size(1) for _ in range(count)), axis=self.random.choice([0, -1]))

    def body(self, nodes, inputs, outputs):
        ends = ([helper.make_tensor_value_info(name, kind, None) for name, kind in side] for side in (inputs, outputs))
        return helper.make_graph(nodes, "body", *ends)

    def loop(self, x):
        n, pick = f"l{len(self.nodes)}", self.random.choice
        step = pick(
            [("Concat", [f"{n}x", f"{n}x"], {"axis": 0}), ("Transpose", [f"{n}x"], {}), ("Neg", [self.tensor()], {})]
        )
        nodes = [
            helper.make_node("Identity", [f"{n}c"], [f"{n}d"]),
            helper.make_node(step[0], step[1], [f"{n}y"], **step[2]),
        ]
        inputs = [(f"{n}i", TensorProto.INT64), (f"{n}c", TensorProto.BOOL), (f"{n}x", TensorProto.FLOAT)]
        body = self.body(nodes, inputs, [(f"{n}d", TensorProto.BOOL), (f"{n}y", TensorProto.FLOAT)])
        for value in body.input[:2]:
            value.type.tensor_type.shape.SetInParent()
        return self.op("Loop", self.constant(pick([0, 1, 2])), pick(["", self.constant(True, bool)]), x, body=body)

    def branch(self, x):
        n = f"i{len(self.nodes)}"
        bodies = {
            key: self.body([helper.make_node("Neg", [name], [n + key])], [], [(n + key, TensorProto.FLOAT)])
            for key, name in (("then_branch", x), ("else_branch", self.tensor()))
        }
        return self.op("If", self.op("Equal", self.size(0), self.size(0)), **bodies)

    def propose(self):
        pick, op, k, x = self.random.choice, self.op, self.constant, self.tensor()
        rank = self.ranks[x]
        axis = self.random.randrange(-rank, rank)

        def bound():
            return (
                self.size(1) if self.random.random() < 0.3 else k([pick([0, 1, 2, 7, -1, -2, -3, -9, 2**62, -(2**62)])])
            )

        window = {"kernel_shape": [2, 2], "strides": [pick([1, 2]), 2], "auto_pad": pick(["SAME_UPPER", "VALID"])}
        return pick(
            [
                lambda: op(pick(["Add", "Mul", "Max", "MatMul"]), x, self.tensor()),
                lambda: op("Slice", x, bound(), bound(), k([axis]), k([pick([1, 1, 2, -1, -2])])),
                lambda: op("Concat", x, pick([x, self.tensor()]), axis=axis),
                lambda: op("Split", x, outputs=2, axis=axis, num_outputs=2),
                lambda: op("Squeeze", x, *pick([[], [k([axis])]])),
                lambda: op("Unsqueeze", x, k([axis])),
                lambda: op("Reshape", x, op("Concat", pick([k([0]), self.size()]), k([-1]), axis=0)),
                lambda: op(
                    pick(["ReduceSum", "ReduceMax", "ReduceMean"]), x, k(pick([[], [axis]])), keepdims=pick([0, 1])
                ),
                lambda: op("Expand", x, self.sizes(pick([1, 2, 3]))),
                lambda: op("Tile", x, self.sizes(rank)),
                lambda: op("ConstantOfShape", self.sizes(2)),
                lambda: op("Pad", x, k([pick([0, 1]), 2]), "", k([axis])),
                lambda: op(
                    "Resize", x, "", op("Concat", *(k([pick([1, 1.5])], np.float32) for _ in range(rank)), axis=0)
                ),
                lambda: op("Cast", op("NonZero", op("Relu", x)), to=TensorProto.FLOAT),
                lambda: op("Range", *(k(value, np.float32) for value in (0, pick([2, 2.5]), pick([1, 0.5])))),
                lambda: op(
                    "Cast", op("Range", k(0), op("Squeeze", self.size()), k(pick([1, 2]))), to=TensorProto.FLOAT
                ),
                lambda: op(
                    "Einsum", x, self.tensor(), equation=pick(["ij,kj->ik", "...j,kj->...k", "ba,ca", "ij,ij->ij"])
                ),
                lambda: op("MaxPool", x, **window),
                lambda: op("Flatten", x, axis=axis),
                lambda: op("SequenceAt", op("SplitToSequence", x, axis=axis, keepdims=pick([0, 1])), k(0)),
                lambda: op("Transpose", x),
                lambda: self.loop(x),
                lambda: self.branch(x),
            ]
        )()

    def grow(self):
        """Keep a proposal only if onnxruntime runs it on every feed. Symbols stand for sizes of at least 1."""
        counts = len(self.nodes), len(self.initializers)
        name = self.propose()
        try:
            values = [run(self.model([name]), feed)[0] for feed in FEEDS]
        except Exception:
            values = []
        if values and all(0 < value.size < 5000 and value.ndim for value in values):
            self.ranks[name] = values[0].ndim
        else:
            del self.nodes[counts[0] :], self.initializers[counts[1] :]


@given(st.randoms(use_true_random=True))
def test_every_annotation_is_true(random):
    builder = Builder(random)
    for _ in range(10):
        builder.grow()
    model = builder.model(list(builder.ranks)[-1:])
    annotated = SymbolicShapeInference.infer_shapes(model)
    note(onnx.printer.to_text(annotated.graph))
    for feed in FEEDS:
        assert false_annotations(annotated, feed) == []
