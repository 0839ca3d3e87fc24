"""Quantize Whisper as a whole application, with Optimum's classes, and judge it by its transcripts.

    pip install "optimum-onnx[onnxruntime]"
    python examples/whisper_optimum.py CLIPS [FOLDER]

CLIPS is a folder of 30 or more short recordings, as 16-bit mono WAV files at 16 kHz. FOLDER gets the float export of
openai/whisper-tiny unless it exists, and FOLDER-int8 gets the result. With CLIPS in the environment, this file also
serves the command:

    ortquant-fixes quantize whisper/ whisper-int8/ --target wer=0.15 \\
        --app examples/whisper_optimum.py:load --data examples/whisper_optimum.py:clips
"""

import os
import sys
import wave
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from transformers import WhisperProcessor

import ortquant_fixes

RATE = 16000


def load(folder):
    """Return a function from a recording to its transcript. The folder may hold float or quantized models."""
    model, processor = ORTModelForSpeechSeq2Seq.from_pretrained(folder), WhisperProcessor.from_pretrained(folder)

    def transcribe(samples):
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = model.generate(features, language="en", task="transcribe", max_new_tokens=60)
        return processor.decode(tokens[0], skip_special_tokens=True)

    return transcribe


def clips(folder=None):
    for path in sorted(Path(folder or os.environ["CLIPS"]).glob("*.wav")):
        with wave.open(str(path)) as file:
            if (file.getframerate(), file.getnchannels(), file.getsampwidth()) != (RATE, 1, 2):
                raise ValueError(f"{path} is not 16-bit mono at 16 kHz.")
            yield np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 32768


def export(folder):
    from optimum.exporters.onnx import main_export

    main_export("openai/whisper-tiny", folder, task="automatic-speech-recognition-with-past")
    for name in ("decoder_model.onnx", "decoder_with_past_model.onnx"):  # The merged decoder holds both.
        Path(folder, name).unlink(missing_ok=True)


def main(recordings, folder="whisper"):
    if not Path(folder).exists():
        export(folder)
    output = f"{Path(folder)}-int8"
    result = ortquant_fixes.quantize_to_target(folder, output, clips(recordings), app=load, target="wer=0.15")
    print(result.verdict)
    for model in result.comparison.models:
        print(f"{model.path}: {model.float_bytes / 1e6:.0f} MB -> {model.quantized_bytes / 1e6:.0f} MB; {model.recipe}")
    print(load(output)(next(clips(recordings))))


if __name__ == "__main__":
    main(*sys.argv[1:])
