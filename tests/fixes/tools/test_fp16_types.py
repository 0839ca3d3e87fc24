import numpy as np
import onnx
from fp16_support import assert_right, branches, layers
from support import dense, needs_quantizer, op_types, run, warns

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools.fp16_conversion import converted

pytestmark = needs_quantizer


def test_a_blocked_if_reads_converted_tensors():
    source = branches("p = Add(h, k)", "p = Neg(h)", "<float k = {2}>")
    assert_right(source, converted(source, op_block_list=["If"]), False)


def test_a_tuple_names_what_is_kept():
    result = converted(dense(), keep_io_types=("y",))
    assert [value.type.tensor_type.elem_type for value in (*result.graph.input, *result.graph.output)] == [10, 1]


def test_sequences_keep_their_type():
    text = "g (seq(float[2]) s) => (seq(float[2]) t) { t = SequenceInsert(s, k) }"
    source = probing.model(text, k=np.array([1, 2], np.float32))
    (got,) = run(converted(source, keep_io_types=True), {"s": [np.ones(2, np.float32)]})
    assert [(each.dtype, each.tolist()) for each in got] == [(np.float32, [1, 1]), (np.float32, [1, 2])]
    source.opset_import[0].version = 13
    with warns("sequences now hold float16: 's', 't'"):
        converted(source, keep_io_types=True)


def test_weights_that_are_listed_as_inputs():
    source = layers("y = MatMul(x, w)", opset=8, ir_version=3)
    source.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, (8, 8)))
    result = converted(source, keep_io_types=True)
    assert_right(source, result, True)
    assert op_types(result) == ["Cast", "MatMul", "Cast"]
    source.ir_version = 4
    with warns("leaves them in float32: 'w'"):
        assert converted(source, keep_io_types=True).graph.input == source.graph.input


def test_an_optional_sequence_that_cannot_keep_its_type_is_named():
    text = "g (optional(seq(float[2])) o) => (float[2] y) { s = OptionalGetElement(o)  y = SequenceAt(s, i) }"
    with warns("optional sequences now hold float16, despite keep_io_types: 'o'"):
        result = converted(probing.model(text, i=np.array(0, np.int64)), keep_io_types=True)
    onnx.checker.check_model(result, full_check=True)
