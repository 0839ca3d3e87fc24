"""A warning is true of the result, and gives no advice that was followed already."""

import numpy as np
import onnx
import pytest
from support import dense, needs_quantizer, no_warning, warns

from ortquant_fixes.fixes import probing

pytestmark = [needs_quantizer, pytest.mark.usefixtures("unchecked")]


def test_weights_that_a_fix_stored_in_int8_do_not_count_as_float():
    weight = np.random.default_rng(0).standard_normal((32, 32, 3), "f")
    weight[0] *= 40
    text = "g (float[1, 32, 8] x) => (float[1, 4, 9] y) { c = Conv(x, w)  y = ConvTranspose(c, v) }"
    with warns("wipe out") as caught:
        probing.dynamic(probing.model(text, w=weight, v=(32, 4, 4)))
    assert not any("stay float" in str(each.message) for each in caught)


def test_a_bfloat16_table_is_named():
    text = "g (int64[N] ids) => (float[N, 8] y) { e = Gather(table, ids)  f = Cast<to = 1>(e)  y = MatMul(f, w) }"
    source = probing.model(text, w=(8, 8))
    table = onnx.TensorProto(name="table", data_type=onnx.TensorProto.BFLOAT16, dims=[1000, 8], raw_data=bytes(16000))
    source.graph.initializer.append(table)
    with warns(r"take up 9\d% of the result: 'table' is bfloat16"):
        probing.dynamic(source)


@pytest.mark.parametrize(
    ("nodes", "is_preprocessed"),
    [
        ("q = QuantizeLinear(w, step)  d = DequantizeLinear(q, step)  h = MatMul(x, d)", False),
        ('h = Einsum<equation = "ab,bc->ac">(x, w)', True),
    ],
    ids=["quantized", "preprocessed"],
)
def test_preprocessing_is_not_advised_where_it_cannot_help(nodes, is_preprocessed):
    text = f"g (float[2, 32] x) => (float[2, 4] y) <float step = {{0.1}}> {{ {nodes}  y = MatMul(h, v) }}"
    source = probing.model(text, w=(32, 32), v=(32, 4))
    with warns("float") as caught:
        probing.dynamic(probing.preprocessed(source) if is_preprocessed else source)
    assert not any("quant_pre_process" in str(each.message) for each in caught)


def test_an_option_that_optimum_always_passes_is_not_called_unknown():
    with no_warning():
        probing.dynamic(dense(), extra_options={"ForceSymmetric": False})


def test_a_stored_table_is_named_if_it_makes_the_file_grow():
    text = "g (float[1, 256] x) => (float[1, 256] y) { table = Mul(rows, columns)  y = MatMul(x, table) }"
    source = probing.model(text, rows=(256, 1), columns=(1, 256))
    with warns(r"larger, at 1\d\d\.\d times the size.*'table'"):
        probing.preprocessed(source)
    with no_warning():
        probing.preprocessed(source, skip_optimization=True)
