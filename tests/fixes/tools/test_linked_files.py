"""The tools read a model whose files are links into one folder, as in the Hugging Face cache."""

from pathlib import Path

import onnx
import pytest
from support import dense, needs_quantizer, posix

from ortquant_fixes.fixes.tools.fp16_conversion import converted
from ortquant_fixes.fixes.tools.nbits import quantized

pytestmark = [needs_quantizer, posix]


@pytest.mark.parametrize("tool", [converted, quantized])
def test_a_model_whose_data_is_a_link(tool):
    Path("blobs").mkdir(), Path("snapshot").mkdir()
    onnx.save(dense(32), "blobs/in.onnx", save_as_external_data=True, location="data")
    for name in ("in.onnx", "data"):
        Path("snapshot", name).symlink_to(f"../blobs/{name}")
    got, wanted = (
        {tensor.name: onnx.numpy_helper.to_array(tensor).tobytes() for tensor in tool(source).graph.initializer}
        for source in ("snapshot/in.onnx", dense(32))
    )
    assert got == wanted
