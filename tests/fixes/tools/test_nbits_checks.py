import onnx
import pytest
from nbits_support import (
    IN_SUBGRAPHS,
    LIKE_RTN,
    assert_right,
    every_algorithm,
    layers,
    since,
)
from onnx import helper
from support import needs_quantizer, no_warning, refuses, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import nbits

pytestmark = needs_quantizer


def gptq(source, **options):
    """It needs torch once it reads samples."""
    return nbits.quantized(source, algo_config=nbits.new_config("GPTQ"), **options)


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


@since("1.24")
@pytest.mark.parametrize("algorithm", ["RTN", "KQuant", "Default"])
def test_eight_bits_beside_a_config(algorithm):
    source, config = layers("y = MatMul(x, w)", w=(32, 32)), nbits.new_config(algorithm)
    assert_right(source, nbits.quantized(source, algo_config=config, bits=8, block_size=128), tolerance=0.02)
    assert getattr(config, "bits", 4) == 4


@since("1.24")
@pytest.mark.parametrize(("quantize", "bits"), [(nbits.by_rtn, 2), (gptq, 8), (nbits.as_qdq, 8)])
def test_bits_that_cannot_be_written_are_refused(quantize, bits):
    with refuses(f"cannot store weights with bits={bits}"):
        quantize(layers("y = MatMul(x, w)", w=(32, 32)), bits=bits)


@since("1.22")
def test_a_setting_that_the_config_overrules_is_reported():
    with warns("no effect: block_size=16"):
        nbits.quantized(layers("y = MatMul(x, w)", w=(32, 32)), algo_config=nbits.new_config("Default"))


@pytest.mark.parametrize("quantize", [nbits.quantized, *IN_SUBGRAPHS[2:], LIKE_RTN[0]])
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
    quantizer = nbits.new_quantizer(source, block_size=24)
    with refuses("Choose 16, 32"):
        quantizer.process()
    assert quantizer.model.model == source


def test_a_subclass_that_treats_nodes_itself_sees_its_gemm():
    seen = []

    class Own(type(nbits.new_quantizer(onnx.ModelProto()))):
        def _process_subgraph(self, stack):
            seen.extend(node.op_type for node in stack[-1].node)

    with no_warning():
        Own(layers("y = Gemm(x, w)", w=(32, 32)), block_size=24).process()
    assert seen == ["Gemm"]


@pytest.mark.parametrize(
    ("call", "shape"),
    [('Einsum<equation = "ab,bc->ac">(x, w)', (32, 32)), ("com.microsoft.Attention<num_heads = 2>(x, w)", (32, 96))],
)
def test_a_weight_of_an_operator_without_a_4_bit_form_is_named(call, shape):
    source = layers(f"y = {call}", w=shape)
    source.graph.node[0].name = "layer"
    with warns("stay in float: (Einsum|Attention) node 'layer' .their operator has no 4-bit form"):
        nbits.quantized(source)
    with no_warning():
        nbits.quantized(source, nodes_to_exclude=["layer"])


def test_a_bfloat16_weight_that_stays_is_named():
    source = probing.model("g (bfloat16[4, 32] x) => (bfloat16[4, 32] y) { y = Gemm(x, w) }")
    source.graph.initializer.append(helper.make_tensor("w", onnx.TensorProto.BFLOAT16, (32, 32), bytes(2048), raw=True))
    with warns("has the type bfloat16"):
        nbits.quantized(source)
