"""Compare ways to give a language model 4-bit weights, on the same samples. Needs onnx_ir, and nncf for its ways.

    python benchmarks/low_bits.py FOLDER/TASK [--other-text FILE --tokenizer NAME] [--ways WAY ...]

Each way gets blocks of 32 with zero points and, if it takes samples, the first 32 of `data/`. Perplexity and top-1
agreement are taken on `test/`, and on FILE, which has a text per line, up to any tab. task_folder.py describes a task.
"""

import argparse
import logging
import os
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", NNCF_CI="1")  # Neither sends usage data then.

import numpy as np
import onnx
import task_folder
from measuring import print_row
from processes import clocks

from ortquant_fixes import equalize, quantize_blocks, quantize_embeddings

CALIBRATION_SAMPLES, BLOCK_SIZE, PASSAGE_TOKENS = 32, 32, 128


def _upstream(config, source, output, _feeds):
    from onnxruntime.quantization import matmul_nbits_quantizer as module

    options = {"algo_config": getattr(module, config)()} if config else {}
    quantizer = module.MatMulNBitsQuantizer(onnx.load(source), block_size=BLOCK_SIZE, accuracy_level=4, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(str(output))


def _nncf(source, output, feeds, **algorithms):
    import nncf
    from onnxruntime.quantization import quant_pre_process

    # NNCF fails on a tied head's Transpose, which this folds.
    quant_pre_process(source, output, skip_symbolic_shape=True)
    options = {"dataset": nncf.Dataset(feeds), "subset_size": len(feeds), **algorithms} if algorithms else {}
    # Below opset 21 it writes MatMulNBits itself, with zero points of a shape that onnxruntime refuses.
    model, mode = onnx.version_converter.convert_version(onnx.load(output), 21), nncf.CompressWeightsMode.INT4_ASYM
    onnx.save(nncf.compress_weights(model, mode=mode, group_size=BLOCK_SIZE, **options), output)


def _equalized_first(source, output, feeds):
    equalize(source, equalized := output.with_suffix(".float.onnx"), feeds)
    quantize_blocks(equalized, output, feeds, block_size=BLOCK_SIZE)
    quantize_embeddings(output, output)  # An equalized head is no longer tied to its table.
    equalized.unlink()


WAYS = {
    "default": partial(_upstream, None),
    "rtn": partial(_upstream, "RTNWeightOnlyQuantConfig"),
    "k_quant": partial(_upstream, "KQuantWeightOnlyQuantConfig"),
    "nncf": _nncf,
    "nncf-awq-scales": partial(_nncf, awq=True, scale_estimation=True),
    "ours-no-samples": lambda source, output, _feeds: quantize_blocks(source, output, block_size=BLOCK_SIZE),
    "ours": partial(quantize_blocks, block_size=BLOCK_SIZE),
    "ours-equalized": _equalized_first,
}


def _passages(file, tokenizer, count):
    from tokenizers import Tokenizer

    text = " ".join(line.partition("\t")[0] for line in file.read_text("utf-8").splitlines())
    ids = np.array(Tokenizer.from_pretrained(tokenizer).encode(text).ids, np.int64)
    rows = ids[: len(ids) - len(ids) % PASSAGE_TOKENS].reshape(-1, 1, PASSAGE_TOKENS)[:count]
    return [{"input_ids": row, "attention_mask": np.ones_like(row)} for row in rows]


def _predict(session, feeds):
    """The perplexity, the likeliest token at each position, and the median CPU time of a passage."""
    losses, tokens, seconds = [], [], []
    for feed in feeds:
        start = time.thread_time()
        logits = session.run(None, feed)[0][0]
        seconds.append(time.thread_time() - start)
        tokens.append(logits.argmax(-1))
        logits = logits[:-1] - logits[:-1].max(-1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), feed["input_ids"][0, 1:]])
    return np.exp(np.concatenate(losses).mean()), np.concatenate(tokens), np.median(seconds)


def _measure(model, texts):
    """`_predict` for each text, and the time of a single token, which stands for a step of generation."""
    session = task_folder.session(str(model))
    token, seconds = {name: value[:, :1] for name, value in texts[0][0].items()}, []
    for _ in range(15):
        start = time.thread_time()
        session.run(None, token)
        seconds.append(time.thread_time() - start)
    return [_predict(session, feeds) for feeds in texts], np.median(seconds)


def _cells(measured, reference):
    (results, step), (wanted, float_step) = measured, reference
    for (perplexity, tokens, _), (_, float_tokens, _) in zip(results, wanted, strict=True):
        yield from (f"{perplexity:.1f}", f"{np.mean(tokens == float_tokens):.3f}")
    yield from (f"{wanted[0][2] / results[0][2]:.1f}x", f"{float_step / step:.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--other-text", type=Path, metavar="FILE")
    parser.add_argument("--tokenizer", metavar="NAME", help="the model's name on Hugging Face")
    parser.add_argument("--judged", type=int, default=30, help="how many passages of each text to judge on")
    arguments = parser.parse_args()
    if arguments.other_text and not arguments.tokenizer:
        parser.error("--other-text needs --tokenizer")
    logging.disable(logging.WARNING)
    source = arguments.task / "model.onnx"
    samples = list(task_folder.feeds(arguments.task / "data", 0, CALIBRATION_SAMPLES))
    texts, headers = [list(task_folder.feeds(arguments.task / "test", 0, arguments.judged))], ["Perplexity", "Top-1"]
    if arguments.other_text:
        texts.append(_passages(arguments.other_text, arguments.tokenizer, arguments.judged))
        headers += ["Other text: perplexity", "Top-1"]
    print_row("Way", *headers, "Speed: passage", "One token", "Size", "CPU seconds", is_header=True)
    reference = _measure(source, texts)
    print_row("float", *_cells(reference, reference), "1", "")
    for way in arguments.ways:
        with tempfile.TemporaryDirectory() as scratch:
            output, start = Path(scratch, "quantized.onnx"), clocks()[0]
            try:
                WAYS[way](source, output, samples)
                cost = f"{output.stat().st_size / source.stat().st_size:.3f}", f"{clocks()[0] - start:.0f}"
                print_row(way, *_cells(_measure(output, texts), reference), *cost)
            except Exception as error:  # The other ways are still worth their time.
                print_row(way, f"fails: {error!r:.200}")


if __name__ == "__main__":
    main()
