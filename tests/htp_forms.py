"""Small QDQ models of the forms that the rules for QNN are about, each with a near miss that the HTP runs rightly."""

import numpy as np

from ortquant_fixes.fixes import probing

FEED = {"x": np.random.default_rng(0).uniform(-2, 2, (1, 8, 8, 8)).astype("f")}
CONSTANTS = {
    "fine": np.array(0.02, "f"),
    "coarse": np.array(0.1, "f"),
    "zero": np.array(128, np.uint8),
    "pads": np.int64([0, 0, 1, 1, 0, 0, 1, 1]),
    "far": np.array(38, np.uint8),
    "near": np.array(118, np.uint8),
    "double": np.float32([1, 1, 2, 2]),
    "half": np.float32([1, 1, 0.5, 0.5]),
    "w": np.random.default_rng(1).integers(0, 256, (8, 8, 1, 1), np.uint8),
    "scales": np.full(8, 0.004, "f"),
    "middle": np.full(8, 128, np.uint8),
    "uneven": np.uint8([0, *[128] * 7]),
    "shifted": np.full(8, 100, np.uint8),
}
PAD = "v = DequantizeLinear({}, coarse, zero)  b = Pad(a, pads, v)"
CONV = "v = DequantizeLinear<axis = 0>(w, scales, {})  b = Conv(a, v)"
POOL = "b = AveragePool<kernel_shape = [{0}, {0}], strides = [2, 2], ceil_mode = 1>(a)"
FLOOR = 'b = Resize<nearest_mode = "floor", coordinate_transformation_mode = "{}">(a, , double)'
# Words of the rule, a form that breaks it, and one that does not.
FORMS = {
    **{op: ("two or more inputs", f"b = {op}(a)", f"b = {op}(a, a)") for op in ("Max", "Min", "Sum", "Mean")},
    "pad": ("Pad's constant", PAD.format("far"), PAD.format("near")),
    "uneven-zero-points": ("one zero point", CONV.format("uneven"), CONV.format("middle")),
    "shifted-zero-points": ("one zero point", CONV.format("shifted"), CONV.format("middle")),
    "resize-floor": ("other pixels", FLOOR.format("half_pixel"), FLOOR.format("asymmetric")),
    "resize-ties": ("other pixels", "b = Resize(a, , half)", "b = Resize(a, , double)"),
    "short-window": ("last window", POOL.format(3), POOL.format(2)),
    "selu": ("does not compile", "b = Selu(a)", "b = Elu(a)"),
}


def quantized(body, batch=1):
    """The body reads `a`, which lies between -2.56 and 2.54, and gives `b`."""
    text = f"""g (float[{batch}, 8, 8, 8] x) => (float[{batch}, 8, H, W] y) {{
        p = QuantizeLinear(x, fine, zero)  a = DequantizeLinear(p, fine, zero)  {body}
        q = QuantizeLinear(b, coarse, zero)  y = DequantizeLinear(q, coarse, zero) }}"""
    return probing.model(text, **CONSTANTS)
