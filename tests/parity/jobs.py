"""The jobs of the parity suite. `python jobs.py upstream|patched FOLDER` runs them all, each into a subfolder."""

import importlib
import itertools
import sys
from functools import partial
from pathlib import Path
from typing import NamedTuple

import onnx
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationMethod, QuantFormat, QuantType
from onnxruntime.quantization.shape_inference import quant_pre_process
from parity import models

from ortquant_fixes.fixes import probing
from ortquant_fixes.runtime.release import release_is

U8, S8 = QuantType.QUInt8, QuantType.QInt8
SWITCHES = "ActivationSymmetric WeightSymmetric CalibMovingAverage DedicatedQDQPair AddQDQPairToWeight UseQDQContribOps"
MODELS = {
    "cnn": models.cnn,
    "old-cnn": partial(models.cnn, 10),
    "attention": models.attention,
    "shared-bias": models.shared_bias,
    "shared-bias-taken-name": partial(models.shared_bias, is_taken=True),
    **{f"constant-{name}": partial(models.constant, name) for name in models.CONSTANTS},
}


class Job(NamedTuple):
    tool: str
    model: str
    options: dict
    given_as: str = "file"
    upstream_is_right: bool = True

    def __str__(self):
        options = (f"{key}={getattr(value, 'name', value)}" for key, value in self.options.items())
        return " ".join([self.tool, self.model, self.given_as, *options])

    def run(self, folder):
        model, source, output = MODELS[self.model](), f"{folder}-in.onnx", f"{folder}/out.onnx"
        if self.given_as == "proto":
            source = model
        else:
            data = {"save_as_external_data": self.given_as == "external", "location": f"{folder.name}-in.data"}
            onnx.save(MODELS[self.model](), source, **data)
        if self.tool == "static":
            quantization.quantize_static(source, output, probing.Reader(models.feeds(model)), **self.options)
        else:
            tool = quant_pre_process if self.tool == "preprocess" else quantization.quantize_dynamic
            tool(source, output, **self.options)


def preprocessing():
    for model, skips in itertools.product(("cnn", "attention"), itertools.product([False, True], repeat=3)):
        # Upstream drops the optimizer's work in silence in the first case, and loses its file in the second.
        is_wrong = (skips[2] and release_is(">=1.24,<1.31")) or (skips[1] and release_is("<1.31"))
        if skips[0] or not is_wrong:
            names = "skip_optimization", "skip_onnx_shape", "skip_symbolic_shape"
            yield Job("preprocess", model, dict(zip(names, skips, strict=True)))
    yield Job("preprocess", "cnn", {}, "external")
    yield Job("preprocess", "cnn", {"auto_merge": True})
    yield Job("preprocess", "old-cnn", {})
    yield Job("preprocess", "shared-bias", {})
    one_file = {"all_tensors_to_one_file": True, "external_data_location": "weights.data"}
    yield Job("preprocess", "cnn", {"save_as_external_data": True, **one_file})
    for name in models.CONSTANTS:
        if "string" in name and release_is("<1.18"):
            continue  # A default session cannot load the source model either.
        yield Job("preprocess", f"constant-{name}", {}, upstream_is_right=name == "value")


def quantizing():
    methods = CalibrationMethod.MinMax, CalibrationMethod.Entropy, CalibrationMethod.Percentile
    for form, method, (activation, weight), per_channel in itertools.product(
        QuantFormat, methods, [(U8, U8), (U8, S8), (S8, S8)], [False, True]
    ):
        types = {"activation_type": activation, "weight_type": weight, "reduce_range": weight is U8 and per_channel}
        yield Job(
            "static", "cnn", {"quant_format": form, "calibrate_method": method, "per_channel": per_channel} | types
        )
    for model in ("cnn", "attention"):
        yield from (Job("static", model, {"extra_options": {name: True}}) for name in SWITCHES.split())
        yield Job("static", model, {"activation_type": QuantType.QUInt16})
        extra = {"QuantizeBias": False, "MinimumRealRange": 0.5}
        yield Job("static", model, {"extra_options": extra, "per_channel": True})
        for tool, options in (("static", {}), ("dynamic", {"weight_type": U8})):
            for given_as in ("file", "external", "proto"):
                if (tool, given_as) != ("static", "proto") or release_is(">=1.21"):  # Earlier, it loses the weights.
                    yield Job(tool, model, options, given_as)
            yield Job(tool, model, {**options, "use_external_data_format": True})
            yield Job(tool, model, {**options, "nodes_to_exclude": ["to.y"], "per_channel": True, "reduce_range": True})
    # Before 1.20.1 both layers get the first one's scale for the bias.
    yield Job("static", "shared-bias", {"reduce_range": True}, upstream_is_right=release_is(">=1.20.1"))
    yield Job("static", "shared-bias-taken-name", {"reduce_range": True}, upstream_is_right=False)
    yield Job("dynamic", "shared-bias", {"weight_type": U8})
    yield Job("static", "constant-value", {"reduce_range": True})


JOBS = [*preprocessing(), *(quantizing() if release_is(">=1.18") else ())]

if __name__ == "__main__":
    if sys.argv[1] == "patched":
        importlib.import_module("ortquant_fixes.apply")
    for number, job in enumerate(JOBS):
        (folder := Path(sys.argv[2], str(number))).mkdir()
        try:
            job.run(folder)
        except Exception as error:
            (folder / "error").write_text(repr(error), "utf-8")
