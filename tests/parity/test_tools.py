"""Where the other tools are right, their results are upstream's, byte for byte."""

import importlib
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_parity, dense, needs_quantizer, no_warning, upstream

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.tools import config, debugger, nbits, qnn, tool_seams
from ortquant_fixes.fixes.tools.fp16_conversion import converted
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.runtime.release import release_is

pytestmark = needs_quantizer


def since(release, *values):
    return pytest.param(*values, marks=pytest.mark.skipif(release_is(f"<{release}"), reason=f"came with {release}"))


def decoder(opset=17, last="MatMul(a, u)"):
    """It imports com.microsoft, as without that RTN's result is invalid."""
    text = f"""g (int64[3] ids) => (float[3, 64] y) {{ e = Gather(table, ids)  h = MatMul(e, w)  s = Softmax(h)
        t = MatMul(s, v)  a = com.microsoft.Gelu(t)  y = {last} }}"""
    model = probing.model(text, opset, table=(48, 64), **dict.fromkeys("wvu", (64, 64)))
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    return model


def assert_quiet_parity(job):
    with no_warning():
        assert_parity(job)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_symmetric": True, "accuracy_level": 4, "nodes_to_exclude": ["to_t"]},
        since("1.19", {"quant_format": seams.upstream().QuantFormat.QDQ}),
        since("1.20", {"op_types_to_quantize": ("MatMul", "Gather")}),
        since("1.24", {"bits": 8}),
        since("1.24", {"bits": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("opset", [11, 17])
def test_the_default_algorithm(options, opset):
    source = decoder(opset)
    source.ir_version = 10  # With less, some releases write 4-bit types that a recent onnx refuses.
    assert_quiet_parity(lambda: nbits.quantized(copy_of(source), **options))


def test_a_shared_weight_in_the_operator_format():
    assert_quiet_parity(lambda: nbits.quantized(decoder(last="MatMul(a, w)")))


@pytest.mark.parametrize("algorithm", [since("1.23", "RTN"), since("1.23", "KQuant")])
@pytest.mark.parametrize("is_symmetric", [False, True])
def test_rtn_from_file_to_file(algorithm, is_symmetric):
    def files(folder):
        Path(folder).mkdir()
        settings = {"algo_config": nbits.new_config(algorithm), "is_symmetric": is_symmetric, "block_size": 32}
        quantizer = nbits.new_quantizer("in.onnx", **settings)
        quantizer.process()
        quantizer.model.save_model_to_file(f"{folder}/out.onnx", True)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    onnx.save(decoder(), "in.onnx")
    with upstream():
        theirs = files("theirs")
    assert files("ours") == theirs


def test_bnb4():
    def job():
        quantizer = importlib.import_module(tool_seams.BNB4).MatMulBnb4Quantizer(decoder(), 1, 64)
        quantizer.process()
        return quantizer.model.model

    assert_quiet_parity(job)


def test_qnn_fusions():
    text = """g (float[1, 4, 8] x) => (float[1, 4, 8] y)
        <float two = {2}, float tiny = {0.00001}, float wide = {1.4142135}, float one = {1}, float half = {0.5}> {
        mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)  squares = Pow(centred, two)
        spread = ReduceMean<axes = [-1]>(squares)  safe = Add(spread, tiny)  root = Sqrt(safe)
        unit = Div(centred, root)  scaled = Mul(unit, gain)  n = Add(scaled, bias)
        d = Div(n, wide)  e = Erf(d)  a = Add(e, one)  m = Mul(n, a)  y = Mul(m, half) }"""
    source = probing.model(text, gain=(8,), bias=(8,))
    assert_quiet_parity(lambda: qnn.preprocessed(source, fuse_layernorm=True, inputs_to_make_channel_last=["x"]))


@pytest.mark.parametrize(
    "excluded", [since("1.20.1", ["second"]), since("1.20.1", lambda _, node: node.name == "second")]
)
def test_a_config_with_overrides(excluded):
    def job():
        overrides = {
            "x": [{"scale": np.array(0.03, np.float32), "zero_point": np.array(128, np.uint8)}],
            "h": [{"rmin": np.array(-3, np.float32), "rmax": np.array(3, np.float32)}],
            "w": [{"rmin": -2.1, "rmax": 2.1}],
        }
        reader, tool = probing.Reader(probing.samples(dense())), seams.upstream()
        settings = tool.get_qdq_config("in.onnx", reader, nodes_to_exclude=excluded, tensor_quant_overrides=overrides)
        tool.quantize("in.onnx", "out.onnx", settings)
        return onnx.load("out.onnx")

    onnx.save(dense(), "in.onnx")
    assert_quiet_parity(job)


@pytest.mark.skipif(not config.has_runner(), reason="came with 1.22")
def test_the_runner():
    Path("overrides.json").write_text('{"x": [{"scale": 0.03, "zero_point": 128}]}', "utf-8")
    assert_quiet_parity(
        lambda: config.run_command(dense(), "--per_channel", "--tensor_quant_overrides", "overrides.json")
    )


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_debuggers_tables(per_channel):
    def tables():
        tool, feeds = debugger.tool(), probing.samples(dense())
        weights = tool.create_weight_matching("in.onnx", "out.onnx")
        found = [debugger.activations(onnx.load(path), feeds) for path in ("out.onnx", "in.onnx")]
        stored = [
            (name, side, each.dtype, each.tobytes()) for name, row in weights.items() for side, each in row.items()
        ]
        return (
            stored,
            tool.compute_weight_error(weights),
            tool.compute_activation_error(tool.create_activation_matching(*found)),
        )

    onnx.save(dense(), "in.onnx")
    onnx.save(probing.static(dense(), per_channel=per_channel), "out.onnx")
    with upstream():
        theirs = tables()
    with no_warning():
        assert tables() == theirs and all(theirs)


@pytest.mark.parametrize(
    "options", [{}, {"disable_shape_infer": True}, {"keep_io_types": True}, {"force_fp16_initializers": True}], ids=str
)
@pytest.mark.parametrize("as_file", [False, True])
def test_the_float16_converter(options, as_file):
    if as_file and os.name == "nt":
        pytest.skip("on Windows, upstream cannot reopen its own temporary file")
    source = decoder()
    onnx.save(copy_of(source), "in.onnx", save_as_external_data=True)
    assert_quiet_parity(lambda: converted("in.onnx" if as_file else copy_of(source), **options))
