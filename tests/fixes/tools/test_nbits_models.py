from pathlib import Path

import onnx
import pytest
from nbits_support import IDS, TABLES, assert_right, layers, since
from onnx import helper
from support import needs_quantizer

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import nbits
from ortquant_fixes.graph.edit import copy_of

pytestmark = needs_quantizer


@since("1.20")
@pytest.mark.parametrize(("opset", "ir_version"), [(11, 6), (8, 3)])
def test_the_nodes_are_converted_with_the_opset(opset, ir_version):
    text = """g (int64[3] ids) => (float[1, 3, 32] y) { e = Gather(w, ids)  u = Unsqueeze<axes = [0]>(e)
        m = ReduceMean<axes = [2]>(u)  s = Softmax<axis = 1>(u)  y = Add(s, m) }"""
    source = probing.model(text, opset, ir_version, w=(48, 32))
    if ir_version == 3:
        source.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, (48, 32)))
    result = nbits.quantized(source, **TABLES)
    assert_right(source, result, feed=IDS)
    assert [value.name for value in result.graph.input] == ["ids"]


@since("1.23")
def test_rtn_takes_a_path_with_external_data_and_a_config_beside_it():
    source = layers("h = MatMul(x, w)  y = MatMul(h, v)", w=(32, 32), v=(32, 32))
    source.graph.node[1].name = "head"
    Path("source").mkdir()
    Path("source/config.json").write_text("{}", "utf-8")
    onnx.save(copy_of(source), "source/in.onnx", save_as_external_data=True)
    quantizer = nbits.new_quantizer(
        Path("source/in.onnx"), algo_config=nbits.new_config("RTN"), nodes_to_exclude=["head"]
    )
    quantizer.process()
    quantizer.model.save_model_to_file("out.onnx", True)
    assert_right(source, onnx.load("out.onnx"), float_weights=1)
