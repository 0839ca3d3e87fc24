"""Download or export the real models that the benchmarks use, with samples for each.

    python benchmarks/zoo.py FOLDER [NAME ...]

FOLDER/NAME gets model.onnx and samples/NNN.npz. It needs benchmarks/requirements.txt.
"""

from __future__ import annotations

import argparse
import os
import pydoc_data.topics
import random
import re
import shutil
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "Xenova/all-MiniLM-L6-v2"
SAMPLES = 264


def download(repository, file, folder):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), folder / "model.onnx")


def manual_sentences():
    """Prose from Python's own language reference, which every installation has."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z ,;'-]{30,200}\.", text)))
    return random.Random(0).sample(found, SAMPLES)


def reviews():
    """Model-written phrases, combined at random. Half of the reviews mix praise and blame, so some are close calls."""
    subjects = [
        "the film",
        "the plot",
        "the acting",
        "the script",
        "the ending",
        "the score",
        "the dialogue",
        "the first hour",
        "the cast",
    ]
    praise = "is a delight|feels fresh and alive|stays with you|is quietly moving|works well enough|has real charm"
    blame = "is a mess|drags badly|never comes together|feels tired|is merely adequate|left me cold"
    choose = random.Random(0).choice
    verdicts = f"{praise}|{blame}".split("|")
    joints = [", and ", ", but ", ", although ", "; still, ", ", even if "]
    found = set()
    while len(found) < SAMPLES:
        found.add(
            choose(joints).join(f"{choose(subjects)} {choose(verdicts)}" for _ in range(choose([1, 2, 2, 3]))) + "."
        )
    return random.Random(0).sample(sorted(found), SAMPLES)


def photos():
    """Random crops of the photographs that scikit-image and scikit-learn ship, normalized for ImageNet."""
    from PIL import Image
    from skimage import data
    from sklearn.datasets import load_sample_images

    images = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket(), *load_sample_images().images]
    images += data.stereo_motorcycle()[:1]
    generator = np.random.default_rng(0)
    for index in range(SAMPLES):
        image = images[index % len(images)]
        side = int(min(image.shape[:2]) * generator.uniform(0.6, 1))
        top, left = (generator.integers(size - side + 1) for size in image.shape[:2])
        crop = np.asarray(Image.fromarray(image[top : top + side, left : left + side]).resize((224, 224))) / 255
        crop = (crop[:, :: generator.choice([1, -1])] - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield {"pixel_values": crop.transpose(2, 0, 1)[None].astype(np.float32)}


def export(model, example, folder, axes, dynamo=False):
    import torch

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, first, second=None):
            return self.model(**dict(zip(example, (first, second), strict=False))).logits

    if dynamo:
        symbols = {axis: torch.export.Dim(name, max=512) for axis, name in axes.items()}
        options = {"dynamic_shapes": [symbols] * len(example), "external_data": False}
    else:
        options = {"dynamic_axes": {**dict.fromkeys(example, axes), "logits": {0: "batch"}}, "opset_version": 17}
    inputs = tuple(torch.from_numpy(np.concatenate([value, value])) for value in example.values())
    names = {"input_names": list(example), "output_names": ["logits"]}
    torch.onnx.export(Logits().eval(), inputs, folder / "model.onnx", dynamo=dynamo, **names, **options)


def distilbert(folder, dynamo=False):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SENTIMENT)
    encoded = [tokenizer(text, return_tensors="np") for text in reviews()]
    feeds = [{name: each[name] for name in ("input_ids", "attention_mask")} for each in encoded]
    model = AutoModelForSequenceClassification.from_pretrained(SENTIMENT, attn_implementation="eager")
    export(model, feeds[0], folder, {0: "batch", 1: "length"}, dynamo)
    return feeds


def resnet50(folder):
    from transformers import AutoModelForImageClassification

    feeds = list(photos())
    export(AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"), feeds[0], folder, {0: "batch"})
    return feeds


def minilm(folder):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    download(MINILM, "onnx/model.onnx", folder)
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    rows = [np.array([tokenizer.encode(text).ids]) for text in manual_sentences()]
    return [{"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": row * 0} for row in rows]


def phonemes(length):
    return np.random.default_rng(length).integers(14, 60, (1, length))


def piper(folder):
    download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", folder)
    without_noise = np.float32([0, 1, 0])
    return [{"input": phonemes(n), "input_lengths": np.array([n]), "scales": without_noise} for n in (12, 31)]


def kokoro(folder):
    download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx", folder)
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32)
    return [{"input_ids": phonemes(n), "style": style, "speed": np.float32([1])} for n in (8, 15)]


BUILDERS = {
    "minilm": minilm,
    "distilbert": distilbert,
    "distilbert-dynamo": lambda folder: distilbert(folder, dynamo=True),
    "resnet50": resnet50,
    "piper": piper,
    "kokoro": kokoro,
}


def samples(folder, start=0, stop=None):
    return [dict(np.load(path)) for path in sorted(Path(folder, "samples").glob("*.npz"))[start:stop]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(BUILDERS))
    arguments = parser.parse_args()
    for name in arguments.names:
        folder = arguments.folder / name
        (folder / "samples").mkdir(parents=True, exist_ok=True)
        for index, feed in enumerate(BUILDERS[name](folder)):
            np.savez(folder / "samples" / f"{index:03}.npz", **feed)
        print("built", folder)


if __name__ == "__main__":
    main()
