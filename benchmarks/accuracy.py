"""Give the search a task's `data/`, then judge its result on `test/`, beside the plain onnxruntime call and a peer.

    python benchmarks/accuracy.py FOLDER [TASK ...] [--peers RESULTS] [--candidates]

task_folder.py describes a task's folder. Its `task.json`, if there is one, holds `score` (accuracy, spearman,
perplexity or none) and the `labels` of `test/`. RESULTS/TASK.onnx is a peer's model, as from nncf_accuracy.py.
"""

import argparse
import json
import logging
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import task_folder
from measuring import print_row
from onnxruntime import quantization

import ortquant_fixes

TARGETS = {
    "resnet50": "top1=0.9",
    "dinov2": "cosine=0.993",
    "distilbert": "top1=0.94",
    "minilm": "cosine=0.995",
    "distilgpt2": "top1=0.89",
    "smollm2": "top1=0.85",
}
STATIC, CALIBRATION_SAMPLES = ("resnet50",), 32


def plain_call(task, output):
    """What a well-read user writes. The fixes are on, as preprocessing fails on some of these models without them."""
    prepared, options = output.with_suffix(".prepared.onnx"), {"per_channel": True, "reduce_range": True}
    quantization.shape_inference.quant_pre_process(task / "model.onnx", prepared)
    if task.name in STATIC:
        feeds = task_folder.feeds(task / "data", 0, CALIBRATION_SAMPLES)
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        quantization.quantize_static(prepared, output, reader, activation_type=quantization.QuantType.QUInt8, **options)
    else:
        extra = {"EnableSubgraph": True}
        quantization.quantize_dynamic(prepared, output, op_types_to_quantize=["MatMul"], extra_options=extra, **options)


def digest(kind, output, feed):
    """What the task's score needs of one output."""
    if kind == "spearman":
        pooled = output.mean(axis=1).ravel()
        return pooled / np.linalg.norm(pooled)
    if kind == "perplexity":
        logits, following = output[0, :-1], feed["input_ids"][0, 1:]
        highest = logits.max(axis=1)
        totals = highest + np.log(np.exp(logits - highest[:, None]).sum(axis=1))
        return (totals - logits[np.arange(len(following)), following]).mean()
    return output.argmax()


def mean_ranks(values):
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[places]


def task_score(kind, digests, labels):
    if kind == "spearman":  # Two samples in a row are a pair.
        similarities = np.sum(np.multiply(digests[::2], digests[1::2]), axis=1)
        return f"{np.corrcoef(mean_ranks(similarities), mean_ranks(labels[::2]))[0, 1]:.3f}"
    if kind == "perplexity":
        return f"{np.exp(np.mean(digests)):.1f}"
    return f"{np.mean(np.equal(digests, labels)):.3f}" if kind == "accuracy" else ""


def judge(task, models, metric):
    """For each model, the float one first: agreement, the task's score, and speed. They take turns on each sample."""
    spec = json.loads((task / "task.json").read_text("utf-8")) if (task / "task.json").exists() else {"score": "none"}
    sessions = [task_folder.session(str(path)) for path in models]
    agreements, digests, seconds = ([[] for _ in models] for _ in range(3))
    for feed in task_folder.feeds(task / "test"):
        outputs = []
        for index, session in enumerate(sessions):
            start = time.thread_time()
            outputs.append(session.run(None, feed)[0])
            seconds[index].append(time.thread_time() - start)
            agreements[index].append(task_folder.agreement(outputs[0], outputs[-1])[metric])
            digests[index].append(digest(spec["score"], outputs[-1], feed))
    for index in range(len(models)):
        score = task_score(spec["score"], digests[index], spec.get("labels"))
        yield np.mean(agreements[index]), score, np.median(np.divide(seconds[0], seconds[index]))


def run(task, peers, scratch, lists_candidates):
    source, target = task / "model.onnx", TARGETS[task.name]
    models = {"float": source, "plain": scratch / "plain.onnx", "search": scratch / "search.onnx"}
    start = time.perf_counter()
    result = ortquant_fixes.quantize_to_target(source, models["search"], task / "data", target=target)
    seconds = time.perf_counter() - start
    plain_call(task, models["plain"])
    if peers and (peers / f"{task.name}.onnx").exists():
        models["peer"] = peers / f"{task.name}.onnx"
    figures = judge(task, list(models.values()), target.partition("=")[0])
    for (way, path), (agreement, score, speed) in zip(models.items(), figures, strict=True):
        size = path.stat().st_size / source.stat().st_size
        print_row(task.name, target, way, f"{agreement:.4f}", score, f"{speed:.2f}x", f"{size:.2f}")
    print(f"    {seconds:.0f} s. {result.verdict}\n    {result.recipe}", flush=True)
    if lists_candidates:
        print(*(f"    {trial}" for trial in result.candidates), sep="\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(TARGETS), metavar="TASK")
    parser.add_argument("--peers", type=Path, metavar="RESULTS")
    parser.add_argument("--candidates", action="store_true", help="also list what the search tried")
    arguments = parser.parse_intermixed_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore", ortquant_fixes.OrtQuantWarning)
    print_row("Task", "Target", "Model", "Agreement", "Score", "Speed", "Size", is_header=True)
    for name in arguments.names:
        with tempfile.TemporaryDirectory() as scratch:
            run(arguments.folder / name, arguments.peers, Path(scratch), arguments.candidates)


if __name__ == "__main__":
    main()
