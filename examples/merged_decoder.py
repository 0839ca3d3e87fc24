"""Quantize T5-small's merged decoder on samples recorded from a translation program.

    pip install ".[example]" "optimum-onnx[onnxruntime]"
    optimum-cli export onnx -m google-t5/t5-small --task text2text-generation-with-past t5-small
    python examples/merged_decoder.py t5-small sentences.txt

`sentences.txt` has one English sentence a line; a few hundred are enough. The decoder takes 28 inputs, most of them
its own cache, so nobody could write samples for it by hand. `Translator` stands for the program that you already have.
"""

import argparse
import os
import tempfile
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

import ortquant_fixes

START, END, MOST_TOKENS = 0, 1, 64
SHOWN = 5


class Translator:
    """Greedy decoding, one token a step."""

    def __init__(self, export, decoder):
        self.tokenizer = Tokenizer.from_file(str(export / "tokenizer.json"))
        self.encoder = onnxruntime.InferenceSession(export / "encoder_model.onnx")
        self.decoder = onnxruntime.InferenceSession(decoder)

    def translate(self, sentence):
        ids = np.array([self.tokenizer.encode(f"translate English to German: {sentence}").ids], np.int64)
        mask = np.ones_like(ids)
        (encoded,) = self.encoder.run(None, {"input_ids": ids, "attention_mask": mask})
        feed = {"encoder_hidden_states": encoded, "encoder_attention_mask": mask}
        for each in self.decoder.get_inputs():
            if each.name.startswith("past_key_values"):
                feed[each.name] = np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32)

        tokens = [START]
        while tokens[-1] != END and len(tokens) < MOST_TOKENS:
            is_first = len(tokens) == 1
            feed["input_ids"] = np.array([tokens[-1:]], np.int64)
            feed["use_cache_branch"] = np.array([not is_first])
            logits, *cache = self.decoder.run(None, feed)
            for output, value in zip(self.decoder.get_outputs()[1:], cache, strict=True):
                if is_first or ".decoder." in output.name:  # The encoder's keys and values come only once.
                    feed[output.name.replace("present", "past_key_values")] = value
            tokens.append(int(logits[0, -1].argmax()))
        return self.tokenizer.decode(tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("export", type=Path, help="the folder that optimum-cli wrote")
    parser.add_argument("sentences", type=Path)
    parser.add_argument("--target", default="top1=0.95")
    parser.add_argument("--time-limit", type=float, default=300, help="seconds for the search")
    arguments = parser.parse_args()
    sentences = [line for line in arguments.sentences.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
    source, output = arguments.export / "decoder_model_merged.onnx", arguments.export / "decoder_quantized.onnx"

    original = Translator(arguments.export, source)
    with tempfile.TemporaryDirectory() as samples:
        with ortquant_fixes.record(samples, limit=500):
            for sentence in sentences[SHOWN:]:
                original.translate(sentence)
        result = ortquant_fixes.quantize_to_target(
            source, output, Path(samples, source.stem), target=arguments.target, time_limit=arguments.time_limit
        )
    print(result.verdict, result.recipe, sep="\n")
    print(f"{source.stat().st_size / 1e6:.0f} MB -> {output.stat().st_size / 1e6:.0f} MB")

    quantized = Translator(arguments.export, output)
    for sentence in sentences[:SHOWN]:  # These were not recorded.
        print(f"\n{sentence}")
        print(f"  float:     {original.translate(sentence)}")
        print(f"  quantized: {quantized.translate(sentence)}")


if __name__ == "__main__":
    main()
