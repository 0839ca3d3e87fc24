import numpy as np
import pytest
from onnx import helper
from support import dense, needs_matching_onnx, needs_quantizer, no_warning, warns

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.tools import debugger
from ortquant_fixes.fixes.tools.nbits import as_qdq
from ortquant_fixes.runtime.release import release_is

pytestmark = needs_quantizer
QuantType = seams.upstream().QuantType
UNSIGNED = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}
WIDE = getattr(QuantType, "QUInt16", None)  # The oldest releases, which skip these tests, lack it.
CONTRIB = {"activation_type": WIDE, "extra_options": {"UseQDQContribOps": True}}


@pytest.mark.parametrize(
    "options",
    [
        {**UNSIGNED, "per_channel": True},
        {"extra_options": {"WeightSymmetric": False}},
        {"per_channel": True, "extra_options": {"AddQDQPairToWeight": True}},
        {**CONTRIB, "weight_type": WIDE},
    ],
    ids=["unsigned", "asymmetric", "pairs", "wide"],
)
def test_sound_weights_get_sound_figures(options):
    result = probing.static(dense(16), **options)
    with no_warning():
        errors = debugger.weight_errors(dense(16), result)
    assert errors.keys() == set("wvb") and min(errors.values()) > 35


@needs_matching_onnx
@pytest.mark.skipif(release_is("<1.19"), reason="4-bit types came with 1.19")
def test_four_bits_whole_and_in_blocks():
    source = probing.model("g (float[2, 32] x) => (float[2, 32] y) { y = MatMul(x, w) }", 21, 10, w=(32, 32))
    for result in (probing.static(source, weight_type=QuantType.QInt4), as_qdq(source)):
        assert 12 < debugger.weight_errors(source, result)["w"] < 30


def test_copies_and_constant_nodes_are_matched():
    text = "g (float[2, 4] x) => (float[2, 4] y) { h = Gemm(x, w, b)  y = Gemm(h, v, b) }"
    source = probing.model(text, b=(4,), w=(4, 4), v=(4, 4))
    source.graph.node.insert(0, helper.make_node("Constant", [], ["v"], value=source.graph.initializer.pop()))
    errors = debugger.weight_errors(source, probing.static(source))
    assert len(errors) == 4 and min(errors.values()) > 35


def test_an_empty_or_partial_table_is_explained():
    with warns("needs the QDQ format"):
        assert debugger.weight_errors(dense(), probing.dynamic(dense())) == {}
    with warns("has no match for them: 'w'"):
        debugger.weight_errors(dense(8), probing.static(debugger.one_layer()))


@pytest.mark.parametrize(
    ("options", "saved", "names"), [(CONTRIB, None, "xhty"), ({}, ["Tanh"], "ht")], ids=["contrib", "some"]
)
def test_the_table_of_activations_is_whole(options, saved, names):
    result = probing.static(dense(), op_types_to_quantize=["Gemm", "MatMul"], **options)
    found = [debugger.activations(each, probing.samples(each), op_types_for_saving=saved) for each in (result, dense())]
    table = debugger.tool().compute_activation_error(debugger.tool().create_activation_matching(*found))
    assert table.keys() == set(names)
    assert all(row.keys() == {"qdq_err", "xmodel_err"} and min(row.values()) > 25 for row in table.values())


def test_the_ratio_of_scalars():
    assert debugger.tool().compute_signal_to_quantization_noice_ratio(np.array(10.0), np.float64(9)) == pytest.approx(
        20
    )
