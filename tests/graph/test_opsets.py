"""A model computes the same after its opset or IR version is raised."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import assert_close, op_types, refuses

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import opsets, walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.runtime.release import release_is


def upgraded(source, version, feed=None):
    result = opsets.upgraded(copy_of(source), version)
    assert walk.default_opset(result) == version
    assert_close(source, result, 1e-6, feed)
    return result


@pytest.mark.parametrize("held_in", ["initializer", "node", "input"])
@pytest.mark.parametrize(
    ("scales", "mode", "count"),
    [((1.5, 1), "nearest", 1), ((0.6, 1), "nearest", 1), ((0.6, 1.5), "nearest", 2), ((0.6, 1.5), "linear", 1)],
    ids=["grows", "shrinks", "both", "linear"],
)
def test_resize_samples_the_same_places_at_opset_11(scales, mode, count, held_in):
    scales, feed = np.float32([1, 1, *scales]), {"x": np.arange(35, dtype="f").reshape(1, 1, 5, 7)}
    source = probing.model(
        f'g (float[1, 1, 5, 7] x) => (float[A, B, C, D] y) {{ y = Resize<mode = "{mode}">(x, s) }}', 10
    )
    source.graph.node[0].name = "resize"
    if held_in == "initializer":
        source.graph.initializer.append(numpy_helper.from_array(scales, "s"))
    elif held_in == "node":
        source.graph.node.insert(0, helper.make_node("Constant", [], ["s"], value=numpy_helper.from_array(scales)))
    else:
        source.graph.input.append(helper.make_tensor_value_info("s", onnx.TensorProto.FLOAT, [4]))
        feed["s"], count = scales, 2 if mode == "nearest" else 1
    assert op_types(upgraded(source, 11, feed)).count("Resize") == count


@pytest.mark.parametrize(("attribute", "nodes"), [("", 5), ("<axis = 0>", 5), ("<axis = -1>", 2)])
def test_hardmax_flattens_as_it_did_before_opset_13(attribute, nodes):
    text = f"g (float[2, 3, 4] x) => (float[2, 3, 4] y) {{ n = Neg(x)  y = Hardmax{attribute}(n) }}"
    source = probing.model(text, 12)
    source.graph.node[1].name = "pick"
    result = upgraded(source, 13)
    assert len(result.graph.node) == nodes and [n.name for n in result.graph.node if n.op_type == "Hardmax"] == ["pick"]
    assert len(upgraded(probing.model(text, 13), 14).graph.node) == 2


def test_only_a_split_without_sizes_is_told_their_number():
    text = "g (float[4] x) => (float[2] a, float[2] b, float[1] c, float[3] d) { a, b = Split(x)  c, d = Split(x, s) }"
    result = upgraded(probing.model(text, 17, s=np.int64([1, 3])), 18)
    assert [walk.attribute(node, "num_outputs") for node in result.graph.node] == [2, None]


def test_a_scan_of_opset_8_keeps_its_direction_and_is_refused_with_lengths():
    text = """g (float[2, 3] s, float[2, 4, 3] x, int64[2] n) => (float[2, 3] y) {
        y = Scan(n, s, x) <num_scan_inputs = 1, directions = [1],
        body = b (float[3] a, float[3] e) => (float[3] r) { r = Sub(e, a)  }> }"""
    source = probing.model(text, 8)
    with refuses(r"from opset 8 to 9 \(the Scan node that gives 'y' has sequence_lens.* Export it with opset 9"):
        opsets.upgraded(copy_of(source), 9)
    source.graph.node[0].input[0] = ""
    assert len(upgraded(source, 9).opset_import) == 1


def test_ir_3_moves_to_4_only_for_an_initializer_that_is_no_input():
    text = "g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }"
    for ir_version, constants, moves in ((3, "w", False), (3, "wv", True), (4, "wv", False)):
        model = probing.model(text, 9, ir_version, **dict.fromkeys(constants, (2,)))
        assert opsets.fit_ir_version(model) == moves
        assert (model.ir_version, len(model.graph.input)) == ((4, 1) if moves else (ir_version, 2))


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax"])
def test_a_softmax_that_a_branch_reads_is_upgraded(operator):
    text = f"""g (float[2, 3, 4] x) => (float[2, 3, 4] y) <bool c = {{1}}> {{ s = {operator}(x)  y = If(c) <
        then_branch = a () => (float[2, 3, 4] u) {{ u = Neg(s) }},
        else_branch = b () => (float[2, 3, 4] v) {{ v = Abs(x) }}> }}"""
    upgraded(probing.model(text, 11), 13)


@pytest.mark.parametrize("version", [11, 19])
@pytest.mark.parametrize(
    "node",
    [
        "Clip<min = -0.5, max = 0.5>",
        "Clip<max = 0.5>",
        "Clip<min = -3e38>",
        "Pad<pads = [0, 0, 0, 1], value = 2.0>",
        'Pad<pads = [0, 1, 0, 0], mode = "edge">',
    ],
)
def test_clip_and_pad_keep_the_type_of_their_input(node, version):
    source = probing.model(f"g (float16[2, 4] x) => (float16[2, N] y) {{ h = Tanh(x)  c = {node}(h)  y = Abs(c) }}", 10)
    onnx.checker.check_model(upgraded(source, version), full_check=True)


@pytest.mark.skipif(release_is("<1.19"), reason="needs opset 21")
def test_group_normalization_gets_a_scale_per_channel_at_opset_21():
    text = "g (float[2, C, 3] x) => (float[2, C, 3] y) { y = GroupNormalization<num_groups = 2>(x, s, b) }"
    source, feed = probing.model(text, 18, s=(2,), b=(2,)), {"x": np.sin(np.arange(36, dtype="f")).reshape(2, 6, 3)}
    upgraded(source, 21, feed)


def test_an_operator_that_only_onnxruntime_knows_stays_as_it_is():
    text = "g (float[2, 4] x) => (float[2, 4] y) { n = SimplifiedLayerNormalization(x, s)  y = Softmax(n) }"
    source = probing.model(text, 12, s=(4,))
    result, feed = opsets.upgraded(copy_of(source), 13), probing.samples(source)[0]
    assert [(each.domain, each.version) for each in result.opset_import] == [("", 13)]
    np.testing.assert_allclose(probing.run(result, feed), probing.run(source, feed))
