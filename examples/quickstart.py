"""Quantize a small valid model that onnxruntime fails on, without and with the fixes. Nothing is downloaded."""

import contextlib
import logging
import os
import tempfile

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import CalibrationDataReader, quant_pre_process, quantize_static

# A Constant in list form, a shared bias `b` beside a tensor called `b0`, and an opset too old for per-channel scales.
MODEL = """<ir_version: 8, opset_import: ["": 12]>
network (float[batch, 2, 4] x) => (float[batch, 8] y) {
    rows = Constant<value_ints = [-1, 8]>()
    flat = Reshape(x, rows)
    b0 = Gemm(flat, w, b)
    y = Gemm(b0, v, b)
}"""
RANDOM = np.random.default_rng(0)
SAMPLES = [{"x": RANDOM.standard_normal((4, 2, 4), np.float32)} for _ in range(8)]


class Reader(CalibrationDataReader):
    def __init__(self):
        self.samples = iter(SAMPLES)

    def get_next(self):
        return next(self.samples, None)


def quantize():
    quant_pre_process("float.onnx", "prepared.onnx")
    quantize_static("prepared.onnx", "int8.onnx", Reader(), per_channel=True, reduce_range=True)
    a, b = (onnxruntime.InferenceSession(path).run(None, SAMPLES[0])[0].ravel() for path in ("float.onnx", "int8.onnx"))
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def main():
    model = onnx.parser.parse_model(MODEL)
    for name, shape in (("w", (8, 8)), ("v", (8, 8)), ("b", (8,))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(RANDOM.standard_normal(shape, np.float32), name))
    onnx.save(model, "float.onnx")
    try:
        quantize()
    except Exception as error:
        print(f"upstream fails: {type(error).__name__}: {error}")

    import ortquant_fixes.apply  # noqa: F401  (the one line)

    print(f"with the fixes, the cosine between float and quantized outputs is {quantize():.4f}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        main()
