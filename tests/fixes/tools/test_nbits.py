import importlib
import logging
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from support import assert_close, needs_quantizer, no_warning, op_types, refuses, run, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.runtime.release import release_is

pytestmark = needs_quantizer
TABLES = {"op_types_to_quantize": ("MatMul", "Gather")}
IDS = {"ids": np.array([0, 5, 47], np.int64)}
TIED = "g (int64[3] ids) => (float[3, 48] y) { e = Gather(w, ids)  turned = Transpose(w)  y = MatMul(e, turned) }"


def since(release):
    return pytest.mark.skipif(release_is(f"<{release}"), reason=f"came with {release}")


def bnb4(source, **options):
    kind = importlib.import_module(seams.BNB4).MatMulBnb4Quantizer
    quantizer = kind(copy_of(source), kind.NF4, 16, **options)
    quantizer.process()
    return quantizer.model.model


def k_quant(source, **options):
    return calls.quantized(source, algo_config=calls.config("KQuant"), **options)


def gptq(source, **options):
    """It needs torch once it reads samples."""
    return calls.quantized(source, algo_config=calls.config("GPTQ"), **options)


LIKE_RTN = [pytest.param(each, marks=since("1.23")) for each in (calls.by_rtn, k_quant)]
IN_SUBGRAPHS = [calls.quantized, bnb4, pytest.param(calls.as_qdq, marks=since("1.19"))]
every_algorithm = pytest.mark.parametrize("quantize", [*IN_SUBGRAPHS, *LIKE_RTN])
like_rtn = pytest.mark.parametrize("quantize", LIKE_RTN)


def layers(body, width=32, inputs="", **weights):
    return probing.model(f"g (float[4, {width}] x{inputs}) => (float[4, {width}] y) {{ {body} }}", **weights)


def branching(inner, before="", after="y = Identity(i)"):
    body = f"""{before}  top = ReduceMax<keepdims = 0>(x)  c = Equal(top, top)
        i = If(c) <then_branch = a () => (float[4, 32] p) {{ p = {inner} }},
                   else_branch = b () => (float[4, 32] q) {{ q = Neg(x) }}>  {after}"""
    return layers(body, w=(32, 32))


def assert_right(source, result, float_weights=0, tolerance=0.2, **options):
    onnx.checker.check_model(result, full_check=True)
    assert_close(source, result, tolerance, **options)
    stored = [tensor for tensor, _ in walk.tensors(result) if tensor.data_type == onnx.TensorProto.FLOAT]
    assert sum(np.prod(tensor.dims) >= 1024 for tensor in stored) == float_weights


@every_algorithm
def test_a_shared_weight_is_stored_once(quantize):
    source = layers("h = MatMul(x, w)  t = MatMul(h, w)  y = MatMul(t, w)", w=(32, 32))
    result = quantize(source)
    assert_right(source, result, tolerance=0.3)
    assert len(result.graph.initializer) <= 3


@pytest.mark.parametrize("quantize", IN_SUBGRAPHS)
@pytest.mark.parametrize(
    "place", [{"before": "h = MatMul(x, w)", "after": "y = Add(i, h)"}, {"after": "y = MatMul(i, w)"}]
)
def test_a_weight_shared_with_a_branch(quantize, place):
    source = branching("MatMul(x, w)", **place)
    assert_right(source, quantize(source))


@like_rtn
def test_rtn_keeps_the_floats_that_a_branch_reads_and_says_so(quantize):
    source = branching("MatMul(h, w)", before="n = Neg(x)  m = Neg(n)  o = Neg(m)  h = MatMul(o, w)")
    with warns("gives 'p'.*does not enter subgraphs"):
        assert_right(source, quantize(source), float_weights=1)


@every_algorithm
@pytest.mark.parametrize(
    "body",
    [
        "y = Gemm<transB = 1, alpha = 0.5, beta = 2.0>(x, w, b)",
        "t = Transpose(x)  y = Gemm<transA = 1>(t, w)",
        "u = Identity(w)  v = Transpose(u)  h = MatMul(x, v)  y = Gemm(h, v, b)",
        "u = Cast<to = 10>(w)  v = Cast<to = 1>(u)  y = MatMul(x, v)",
    ],
    ids=["gemm", "turned", "route", "cast"],
)
def test_hidden_weights_are_quantized(quantize, body):
    source = layers(body, w=(32, 32), b=(32,))
    with no_warning():
        assert_right(source, quantize(source))


@every_algorithm
def test_a_weight_in_a_constant_node_with_two_readers(quantize):
    source = layers("h = MatMul(x, w)  y = MatMul(h, w)", w=(32, 32))
    source.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=source.graph.initializer.pop()))
    assert_right(source, quantize(source))


def test_a_layer_in_a_local_function():
    text = """g (float[4, 32] x) => (float[4, 32] y) { y = local.Dense(x, w) }
        <domain: "local", opset_import: ["": 17]> Dense (a, b) => (c) { c = MatMul(a, b) }"""
    source = probing.model(text, w=(32, 32))
    assert_right(source, calls.quantized(source))


@every_algorithm
def test_an_excluded_gemm_stays_and_a_misspelt_one_is_reported(quantize):
    source = layers("h = Gemm(x, w)  y = Gemm(h, v)", w=(32, 32), v=(32, 32))
    source.graph.node[0].name, source.graph.node[1].name = "body", "lm_head"
    with no_warning():
        result = quantize(source, nodes_to_exclude=["lm_head"])
    assert_right(source, result, float_weights=1)
    assert source.graph.node[1] in result.graph.node
    with warns(r"'lm_haed' \(did you mean 'lm_head'"):
        quantize(source, nodes_to_exclude=["lm_haed"])


@since("1.20")
@pytest.mark.parametrize(
    "text",
    [TIED, "g (int64[3] ids) => (float[3, 32] y) { e = Gather(w, ids)  t = Concat<axis = 1>(e, e)  y = MatMul(t, w) }"],
)
def test_a_table_that_is_also_a_layers_weight(text):
    source = probing.model(text, w=(48 if text == TIED else 64, 32))
    assert_right(source, calls.quantized(source, **TABLES), feed=IDS)


def test_a_tied_head_stays_float_beside_a_float_table():
    source = probing.model(TIED, w=(48, 32))
    with warns("gives 'y'.*would save nothing"):
        assert calls.quantized(source).graph == source.graph


@since("1.20")
@pytest.mark.parametrize(("opset", "ir_version"), [(11, 6), (8, 3)])
def test_the_nodes_are_converted_with_the_opset(opset, ir_version):
    text = """g (int64[3] ids) => (float[1, 3, 32] y) { e = Gather(w, ids)  u = Unsqueeze<axes = [0]>(e)
        m = ReduceMean<axes = [2]>(u)  s = Softmax<axis = 1>(u)  y = Add(s, m) }"""
    source = probing.model(text, opset, ir_version, w=(48, 32))
    if ir_version == 3:
        source.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, (48, 32)))
    result = calls.quantized(source, **TABLES)
    assert_right(source, result, feed=IDS)
    assert [value.name for value in result.graph.input] == ["ids"]


@since("1.20")
def test_tensors_that_are_no_weights_are_left_alone():
    text = """g (int64[3] ids) => (float[3, 32] y, int64[3, 32] n, float[3] s, float[3, 32] m) {
        y = Gather(w, ids)  n = Gather(numbers, ids)  s = Gather(sizes, ids)  m = Gather(mask, ids) }"""
    mask = np.where(np.eye(48, 32), -np.inf, 0.3).astype(np.float32)
    numbers = np.arange(48 * 32, dtype=np.int64).reshape(48, 32)
    source = probing.model(text, 21, 10, w=(48, 32), numbers=numbers, sizes=(48,), mask=mask)
    with warns(r"float: Gather node that gives 'm' \(the weight holds an infinity[^;]*$"):
        result = calls.quantized(source, **TABLES)
    assert op_types(result) == ["GatherBlockQuantized", *["Gather"] * 3] and not any(n.name for n in result.graph.node)
    for wanted, got in zip(run(source, IDS)[1:], run(result, IDS)[1:], strict=True):
        np.testing.assert_array_equal(got, wanted)


@every_algorithm
def test_names_that_upstream_would_make(quantize):
    taken = "w_scales", "w_scale", "w_absmax", "w_DQ_scales", "w_1_scales"
    source = layers(f"h = MatMul(x, w)  y = Sum(h, {', '.join(taken)})", w=(32, 32), **dict.fromkeys(taken, (32,)))
    source.graph.node[0].name, source.graph.node[1].name = "layer", "layer_Q4"
    assert_right(source, quantize(source))


@like_rtn
@pytest.mark.parametrize("width", [16, 40, 48])
def test_an_odd_number_of_blocks(quantize, width):
    source = layers("y = MatMul(x, w)", width, w=(width, width))
    assert_right(source, quantize(source))


@since("1.23")
def test_odd_sizes_per_channel():
    source = layers("y = MatMul(x, w)", 33, w=(33, 33))
    assert_right(source, calls.as_qdq(source, channel_wised_quantize=True, is_symmetric=True))


@like_rtn
@pytest.mark.parametrize(("centre", "spread"), [(1, 0.05), (-3, 0.1), (0.3, 0)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_blocks_of_one_sign(quantize, centre, spread):
    weight = (centre + spread * np.random.default_rng(0).standard_normal((32, 32))).astype(np.float32)
    source = layers("y = MatMul(x, w)", w=weight)
    assert_right(source, quantize(source), tolerance=0.06)


@like_rtn
def test_unnamed_nodes_an_unread_input_and_a_listed_weight(quantize):
    source = layers(
        "h = MatMul(x, w)  t = Neg(h)  u = Neg(t)  y = MatMul(u, v)", 32, ", float[1] unread", w=(32, 32), v=(32, 32)
    )
    source.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, (32, 32)))
    result = quantize(source)
    assert_right(source, result)
    assert [value.name for value in result.graph.input] == ["x", "unread"] and not any(
        n.name for n in result.graph.node
    )


@since("1.23")
def test_one_weight_at_two_precisions():
    source = layers("h = MatMul(x, w)  y = MatMul(h, w)", w=(32, 32))
    source.graph.node[0].name, source.graph.node[1].name = "first", "second"
    config = calls.config("RTN", customized_weight_config={"second": {"bits": 8}})
    assert_right(source, calls.quantized(source, algo_config=config))


@since("1.23")
def test_rtn_takes_a_path_with_external_data_and_a_config_beside_it():
    source = layers("h = MatMul(x, w)  y = MatMul(h, v)", w=(32, 32), v=(32, 32))
    source.graph.node[1].name = "head"
    Path("source").mkdir()
    Path("source/config.json").write_text("{}", "utf-8")
    onnx.save(copy_of(source), "source/in.onnx", save_as_external_data=True)
    quantizer = calls.quantizer(Path("source/in.onnx"), algo_config=calls.config("RTN"), nodes_to_exclude=["head"])
    quantizer.process()
    quantizer.model.save_model_to_file("out.onnx", True)
    assert_right(source, onnx.load("out.onnx"), float_weights=1)


@since("1.24")
@pytest.mark.parametrize("algorithm", ["RTN", "KQuant", "Default"])
def test_eight_bits_beside_a_config(algorithm):
    source, config = layers("y = MatMul(x, w)", w=(32, 32)), calls.config(algorithm)
    assert_right(source, calls.quantized(source, algo_config=config, bits=8, block_size=128), tolerance=0.02)
    assert getattr(config, "bits", 4) == 4


@since("1.24")
@pytest.mark.parametrize(("quantize", "bits"), [(calls.by_rtn, 2), (gptq, 8), (calls.as_qdq, 8)])
def test_bits_that_cannot_be_written_are_refused(quantize, bits):
    with refuses(f"cannot store weights with bits={bits}"):
        quantize(layers("y = MatMul(x, w)", w=(32, 32)), bits=bits)


@since("1.22")
def test_a_setting_that_the_config_overrules_is_reported():
    with warns("no effect: block_size=16"):
        calls.quantized(layers("y = MatMul(x, w)", w=(32, 32)), algo_config=calls.config("Default"))


@pytest.mark.parametrize("quantize", [calls.quantized, *IN_SUBGRAPHS[2:], LIKE_RTN[0]])
@pytest.mark.parametrize("size", [8, 24, 512])
def test_a_block_size_works_or_is_refused(quantize, size):
    source = probing.model("g (float[4, 1024] x) => (float[4, 4] y) { y = MatMul(x, w) }", w=(1024, 4))
    try:
        result = quantize(source, block_size=size)
    except ValueError as error:
        assert f"block_size={size}" in str(error)
    else:
        assert_right(source, result, optimize=True)


def test_a_refused_model_is_left_as_it_was():
    source = layers("y = Gemm(x, w)", w=(32, 32))
    quantizer = calls.quantizer(source, block_size=24)
    with refuses("Choose 16, 32"):
        quantizer.process()
    assert quantizer.model.model == source


def test_a_subclass_that_treats_nodes_itself_sees_its_gemm():
    seen = []

    class Own(type(calls.quantizer(onnx.ModelProto()))):
        def _process_subgraph(self, stack):
            seen.extend(node.op_type for node in stack[-1].node)

    with no_warning():
        Own(layers("y = Gemm(x, w)", w=(32, 32)), block_size=24).process()
    assert seen == ["Gemm"]


def test_the_debug_log_names_the_fix(caplog):
    with caplog.at_level(logging.DEBUG, "ortquant_fixes"):
        calls.quantized(layers("y = Gemm(x, w)", w=(32, 32)))
    assert "nbits-hidden-weights changed: Gemm node that gives 'y'" in caplog.text


def skewed(dtype):
    """Its zero points are far from the default, and differ between the columns."""
    random = np.random.default_rng(0)
    return ((random.standard_normal((96, 96)) + random.choice([-1, 1], 96)) / 14).astype(dtype)


INTEGER_KERNEL_CASES = {
    "one layer": "y = MatMul(x, w)",
    "a shared weight": "n = Tanh(x)  t = Gemm<transB = 1>(x, w)  u = Gemm<transB = 1>(n, w)  y = Add(t, u)",
    "equal weights": "n = Tanh(x)  t = MatMul(x, w)  u = MatMul(n, twin)  y = Add(t, u)",
    "branches": """y = If(c) <then_branch = a () => (T[4, 96] p) { p = MatMul(x, w) },
        else_branch = b () => (T[4, 96] q) { n = Neg(x)  q = Gemm(n, w) }>""",
    "a loop": """once = Constant<value = int64 {1}>()  y = Loop(once, , x) <body = b (int64 i, bool go, T[4, 96] z) =>
        (bool on, T[4, 96] u) { on = Identity(go)  u = MatMul(z, w) }>""",
}


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
@pytest.mark.parametrize("body", INTEGER_KERNEL_CASES.values(), ids=INTEGER_KERNEL_CASES)
def test_the_integer_kernels_compute_the_result_correctly(body, kind, dtype):
    text = f"g (T[4, 96] x, bool c) => (T[4, 96] y) {{ {body} }}".replace("T[", f"{kind}[")
    source = probing.model(text, w=skewed(dtype), twin=skewed(dtype))
    feed = {"x": np.random.default_rng(1).standard_normal((4, 96)).astype(dtype), "c": np.array(True)}
    plain, fast = (calls.quantized(source, block_size=32, accuracy_level=level) for level in (None, 4))
    onnx.checker.check_model(fast)
    wanted, got = (run(model, feed, optimize=True)[0].astype(np.float32) for model in (plain, fast))
    assert np.linalg.norm(got - wanted) < 0.03 * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("call", "shape"),
    [('Einsum<equation = "ab,bc->ac">(x, w)', (32, 32)), ("com.microsoft.Attention<num_heads = 2>(x, w)", (32, 96))],
)
def test_a_weight_of_an_operator_without_a_4_bit_form_is_named(call, shape):
    source = layers(f"y = {call}", w=shape)
    source.graph.node[0].name = "layer"
    with warns("stay in float: (Einsum|Attention) node 'layer' .their operator has no 4-bit form"):
        calls.quantized(source)
    with no_warning():
        calls.quantized(source, nodes_to_exclude=["layer"])


def test_a_bfloat16_weight_that_stays_is_named():
    source = probing.model("g (bfloat16[4, 32] x) => (bfloat16[4, 32] y) { y = Gemm(x, w) }")
    source.graph.initializer.append(helper.make_tensor("w", onnx.TensorProto.BFLOAT16, (32, 32), bytes(2048), raw=True))
    with warns("has the type bfloat16"):
        calls.quantized(source)
