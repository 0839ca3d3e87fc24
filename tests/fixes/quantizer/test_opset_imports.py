"""The worked example of CONTRIBUTING.md."""

from onnx import helper
from support import assert_close, assert_parity, dense, every_mode, needs_quantizer

pytestmark = needs_quantizer


@every_mode
def test_the_default_domain_imported_twice(quantize):
    source = dense()
    source.opset_import.append(source.opset_import[0])
    assert_close(dense(), quantize(source))


@every_mode
def test_another_domain_changes_no_byte(quantize):
    source = dense()
    source.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    assert_parity(lambda: quantize(source))
