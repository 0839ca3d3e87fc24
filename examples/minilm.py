"""Quantize Xenova/all-MiniLM-L6-v2 per channel with onnxruntime's own calls. Needs `pip install ".[example]"`.

Upstream fails twice here: shape inference gives up at the position table, and it writes per-channel nodes into an
opset 11 model. Quantizing every operator costs this model much accuracy; `ortquant-fixes quantize` finds better.
"""

import logging
import os
import tempfile

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import CalibrationDataReader, quant_pre_process, quantize_static
from tokenizers import Tokenizer

import ortquant_fixes.apply  # noqa: F401

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "The train to the coast leaves at seven.",
    "She planted tomatoes along the south wall.",
    "Interest rates fell for the third month in a row.",
    "How do I reset my password?",
    "A cold front will bring rain to the valley tonight, and snow above two thousand metres.",
    "The committee postponed its vote.",
    "Knead the dough until it is smooth.",
    "Smaller models are cheaper to run on a phone.",
]


def encode(tokenizer, sentence):
    ids = np.array([tokenizer.encode(sentence).ids], np.int64)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


class Reader(CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


def main(folder):
    source = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    *calibration, unseen = (encode(tokenizer, sentence) for sentence in SENTENCES)

    prepared, result = f"{folder}/prepared.onnx", f"{folder}/int8.onnx"
    quant_pre_process(source, prepared)
    quantize_static(prepared, result, Reader(calibration), per_channel=True)

    onnx.checker.check_model(result)
    opset = next(entry.version for entry in onnx.load(result).opset_import if not entry.domain)
    print(f"{os.path.getsize(source) / 1e6:.0f} MB -> {os.path.getsize(result) / 1e6:.0f} MB, opset {opset}")
    a, b = (onnxruntime.InferenceSession(path).run(None, unseen)[0][0].mean(axis=0) for path in (source, result))
    print(f"cosine of the embeddings of an unseen sentence: {a @ b / np.linalg.norm(a) / np.linalg.norm(b):.3f}")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
