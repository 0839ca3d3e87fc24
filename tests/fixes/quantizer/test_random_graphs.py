"""Random graphs, hostile names and options: the result is valid, loads, is close to float, and keeps parity."""

import itertools
import warnings

import numpy as np
import onnx
from hypothesis import given, note
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import CalibrationMethod, QuantType
from support import MODES, graphs, needs_quantizer, run, upstream

import ortquant_fixes
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.catalogue import CATALOGUE
from ortquant_fixes.patching.fix import Kind

pytestmark = needs_quantizer
WIDTH, HIDDEN = 6, 1024
SUFFIXES = (
    *(
        "0",
        "1",
        "_1",
        "_scale",
        "_zero_point",
        "_quantized",
        "quantized",
        "_quantized_scale",
        "_quant",
        "_MatMul",
        "_Add",
    ),
    *("_QuantizeLinear", "_DequantizeLinear", "_QuantizeLinear_Output", "_QuantizeLinear_Input", "_Transposed"),
    *(
        "_DequantizeLinear_Output",
        "_ReduceMin",
        "_ReduceMax_Reshape",
        "_output_quantized",
        "_quant_scales_mul",
        "<0|t>",
    ),
)


class Builder:
    """Every activation is [N, WIDTH] and about 1 in size. Without `hazards`, upstream has no reason to be wrong."""

    def __init__(self, random, hazards):
        self.random, self.hazards, self.numbers = random, hazards, np.random.default_rng(random.getrandbits(32))
        self.nodes, self.initializers, self.activations, self.shared = [], [], ["x"], {}
        self.counter, self.depth = itertools.count(), 0

    def op(self, kind, *inputs, outputs=1, **attributes):
        number = next(self.counter)
        names = [f"t{number}.{index}" for index in range(outputs)]
        name = f"n{number}" if self.random.random() < 0.7 else None
        self.nodes.append(helper.make_node(kind, inputs, names, name, **attributes))
        return names[0] if outputs == 1 else names

    def constant(self, array):
        if self.hazards and self.random.random() < 0.15:
            return self.op("Constant", value=numpy_helper.from_array(array))
        self.initializers.append(numpy_helper.from_array(array, f"k{next(self.counter)}."))
        return self.initializers[-1].name

    def weight(self, *shape, size=0.7):
        if not (self.hazards and shape in self.shared and self.random.random() < 0.6):
            self.shared[shape] = self.constant(np.asarray(self.numbers.uniform(-size, size, shape), np.float32))
        return self.shared[shape]

    def ints(self, *values):
        return self.constant(np.array(values, np.int64))

    def conv(self, x):
        image = self.op("Reshape", x, self.ints(-1, WIDTH, 1, 1))
        kind = self.random.choice(["Conv", "Conv", "ConvTranspose"])
        groups = self.random.choice([1, 2]) if self.hazards else 1
        bias = self.random.choice([[], [self.weight(WIDTH)], [""] * self.hazards])
        return self.op("Flatten", self.op(kind, image, self.weight(WIDTH, WIDTH // groups, 1, 1), *bias, group=groups))

    def gemm(self, x):
        pick = self.random.choice
        shape = pick([(WIDTH,), (WIDTH,), (1, WIDTH), (1,), ()]) if self.hazards else (WIDTH,)
        factors = pick([{}, {}, {"alpha": 0.5}, {"beta": 2.0}]) if self.hazards else {}
        return self.op("Gemm", x, self.weight(WIDTH, WIDTH), self.weight(*shape), transB=pick([0, 1]), **factors)

    def wide_layers(self, x):
        """Their weights are large enough to be kept on disk, as those of real models are."""
        up, down = self.weight(WIDTH, HIDDEN), self.weight(HIDDEN, WIDTH, size=HIDDEN**-0.5)
        return self.op("MatMul", self.op("Tanh", self.op("MatMul", x, up)), down)

    def branch(self, x, y):
        """Each body is a small random graph, with its own initializers. It also reads outer values and weights."""

        def body(start):
            outer = self.nodes, self.initializers, self.activations, self.shared
            self.nodes, self.initializers, self.activations, self.shared = [], [], [y, start], dict(self.shared)
            self.depth += 1
            for _ in range(self.random.randint(1, 2)):
                self.grow()
            result = helper.make_tensor_value_info(self.activations[-1], TensorProto.FLOAT, ["N", WIDTH])
            graph = helper.make_graph(self.nodes, "body", [], [result], self.initializers)
            self.nodes, self.initializers, self.activations, self.shared = outer
            self.depth -= 1
            return graph

        condition = self.constant(np.array(self.random.random() < 0.5))
        return self.op("If", condition, then_branch=body(x), else_branch=body(y))

    def grow(self):
        pick, op = self.random.choice, self.op
        x, y = pick(self.activations[-2:]), pick(self.activations)
        sound = [
            lambda: op("MatMul", x, self.weight(WIDTH, WIDTH)),
            lambda: self.gemm(x),
            lambda: self.conv(x),
            lambda: self.wide_layers(x),
            lambda: op("Relu", self.gemm(x)),
            lambda: op(pick(["Add", "Sub"]), x, pick([y, self.weight(WIDTH)])),
            lambda: op(pick(["Tanh", "Sigmoid", "Softmax", "LeakyRelu"]), x),
            lambda: op("Concat", *op("Split", x, axis=1, outputs=2)[::-1], axis=1),
        ]
        hazardous = [
            lambda: op("Relu", x),
            lambda: op(
                "Clip", x, *(self.constant(np.float32(v)) for v in pick([(0, 6), (0.3, 1), (-1, -0.2), (-0.5, 0.5)]))
            ),
            *[lambda: self.branch(x, y) if self.depth < 2 else op("Neg", x)] * 3,
            lambda: op("Where", self.constant(np.arange(WIDTH) % 2 == 0), x, y),
            lambda: op("MatMul", x, op("Transpose", self.weight(WIDTH, WIDTH))),
            lambda: op("Add", x, op("Gather", self.weight(WIDTH, WIDTH), self.ints(1))),
            lambda: op(
                "Softmax", op("Add", x, self.constant(np.float32([pick([-np.inf, -3.4e38])] + [0] * (WIDTH - 1))))
            ),
            lambda: op("Pad", x, self.ints(0, -1, 0, 1), pick([self.weight(), self.constant(np.float32(3))])),
            lambda: op(
                "LayerNormalization",
                op("Add", x, self.constant(np.arange(WIDTH, dtype="f"))),
                self.weight(WIDTH),
                self.weight(WIDTH),
            ),
        ]
        self.activations.append(pick(sound + hazardous * self.hazards)())

    def model(self):
        # Older optimizers cannot fuse a Clip that reads an input which is also an output.
        clipped = {node.input[0] for node in self.nodes if node.op_type == "Clip"} & {"x"}
        unread = set(self.activations).difference(*(node.input for node in self.nodes))  # A hazard on 1.18.
        inner = {self.random.choice(self.activations)} - clipped if self.hazards else unread
        ends = [["x"], sorted({self.activations[-1], *inner})]
        ends = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", WIDTH]) for name in side] for side in ends
        )
        graph = helper.make_graph(self.nodes, "g", *ends, self.initializers)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def with_hostile_names(model, random):
    """Each new name is an earlier one with a suffix that upstream uses."""
    result, given = onnx.ModelProto(), ["x"]
    result.CopyFrom(model)

    def hostile(taken):
        while (name := random.choice(given[: 6 + len(given) // 3]) + random.choice(SUFFIXES)) in taken.values():
            continue
        given.append(name)
        return name

    values, nodes = {"": "", "x": "x"}, {}
    for graph in graphs(result.graph):
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [
                    values[name] if name in values else values.setdefault(name, hostile(values)) for name in names
                ]
            if node.name:
                node.name = nodes.setdefault(node.name, hostile(nodes))
        for item in (*graph.initializer, *graph.output):
            item.name = values.setdefault(item.name, hostile(values))
    return result


def draw_options(random, mode, hazards):
    pick = random.choice
    options = {"per_channel": pick([False, True]), "reduce_range": True, "extra_options": {}}
    options["weight_type"] = (
        pick([QuantType.QUInt8, QuantType.QInt8]) if hazards or mode != "dynamic" else QuantType.QUInt8
    )
    switches = ["ForceQuantizeNoInputCheck"] * hazards
    if mode != "dynamic":
        signed = options["weight_type"] == QuantType.QInt8 and pick([False, True])
        options["activation_type"] = QuantType.QInt8 if signed else QuantType.QUInt8
        options["calibrate_method"] = pick(
            [CalibrationMethod.MinMax] * 3 + [CalibrationMethod.Percentile, CalibrationMethod.Entropy]
        )
        switches += ["CalibTensorRangeSymmetric", "ActivationSymmetric"] * hazards
    switches += ["DedicatedQDQPair", "AddQDQPairToWeight"] * (mode == "qdq")
    options["extra_options"] = {name: True for name in switches if random.random() < 0.2}
    if hazards and random.random() < 0.6:
        options["extra_options"]["EnableSubgraph"] = True
    return options


def quantized(mode, model, options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return MODES[mode](model, **{**options, "extra_options": dict(options["extra_options"])})


def build(random, mode, hazards):
    builder = Builder(random, hazards)
    builder.activations.append(builder.gemm("x"))
    for _ in range(random.randint(0, 5)):
        builder.grow()
    model, options = builder.model(), draw_options(random, mode, hazards)
    note(f"{onnx.printer.to_text(model.graph)}\n{options}")
    return model, options


@given(st.randoms(use_true_random=True), st.sampled_from(sorted(MODES)))
def test_result_is_sound_under_any_names(random, mode):
    model, options = build(random, mode, hazards=True)
    feed = probing.samples(model)[0]
    results = [quantized(mode, each, options) for each in (model, with_hostile_names(model, random))]
    for result in results:
        onnx.checker.check_model(result)
        for wanted, *got in zip(run(model, feed), run(result, feed), run(result, feed, optimize=True), strict=True):
            assert np.abs(np.array(got) - wanted).mean() < 0.07 * max(1, np.abs(wanted).max())
    for plain, renamed in zip(*(run(result, feed) for result in results), strict=True):
        np.testing.assert_array_equal(plain, renamed)


@given(st.randoms(use_true_random=True), st.sampled_from(sorted(MODES)))
def test_bytes_are_upstreams_where_it_is_right(random, mode):
    model, options = build(random, mode, hazards=False)
    with upstream():
        theirs = quantized(mode, model, options)
    ours = quantized(mode, model, options)
    assert ours.SerializeToString() == theirs.SerializeToString()


@given(st.randoms(use_true_random=True), st.sampled_from(sorted(MODES)))
def test_speed_ups_change_no_byte_of_a_repaired_model(random, mode):
    model, options = build(random, mode, hazards=True)
    ortquant_fixes.install(skip=[fix.name for fix in CATALOGUE if fix.kind is Kind.SPEED])
    slow = quantized(mode, model, options)
    ortquant_fixes.install()
    assert quantized(mode, model, options).SerializeToString() == slow.SerializeToString()
