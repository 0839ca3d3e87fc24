"""Search with the profile `qnn` on a real network, and judge the result on Qualcomm's HTP emulator.

    python benchmarks/qnn_emulator.py FOLDER [TASK] [--target top1=0.8] [--samples 40] [--tests 30]

task_folder.py describes a task's folder. It needs `pip install ".[qnn]"`. The emulator needs fixed shapes, so the
inputs get those of the first sample. The result is opened with no fallback to the CPU, and run on `test/`.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import task_folder
from onnxruntime.tools.onnx_model_utils import make_input_shape_fixed

import ortquant_fixes


def on_the_htp(model):
    import onnxruntime
    import onnxruntime_qnn as qnn

    onnxruntime.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == qnn.EP_NAME]
    backend = {"backend_path": qnn.get_qnn_htp_path(), "htp_arch": "73", "offload_graph_io_quantization": "0"}
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    options.add_provider_for_devices(devices, backend)
    return onnxruntime.InferenceSession(model, options, enable_fallback=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("task", nargs="?", default="resnet18")
    parser.add_argument("--target", default="top1=0.8")
    parser.add_argument("--samples", type=int, default=40, help="of data/, for the search")
    parser.add_argument("--tests", type=int, default=30, help="of test/, for the table")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    task = arguments.folder / arguments.task
    data, model = list(task_folder.feeds(task / "data", stop=arguments.samples)), onnx.load(task / "model.onnx")
    for name in (value.name for value in model.graph.input if value.name in data[0]):
        make_input_shape_fixed(model.graph, name, list(data[0][name].shape))
    with tempfile.TemporaryDirectory() as scratch:
        source, output, start = f"{scratch}/fixed.onnx", f"{scratch}/out.onnx", time.perf_counter()
        onnx.save(model, source)
        result = ortquant_fixes.quantize_to_target(source, output, data, target=arguments.target, profile="qnn")
        seconds, sessions = time.perf_counter() - start, (task_folder.session(source), on_the_htp(output))
        tests = task_folder.feeds(task / "test", stop=arguments.tests)
        scores = [task_folder.agreement(*(each.run(None, feed)[0] for each in sessions)) for feed in tests]
    top1, cosine = (np.mean([each[name] for each in scores]) for name in ("top1", "cosine"))
    print("| Model | Target | Recipe | Verdict | Seconds | Top-1 on the HTP | Cosine on the HTP |\n" + "|---" * 7 + "|")
    cells = arguments.task, f"`{arguments.target}`", result.recipe, result.outcome, f"{seconds:.0f}"
    print(f"| {' | '.join(cells)} | {top1:.3f} | {cosine:.4f} |")


if __name__ == "__main__":
    main()
