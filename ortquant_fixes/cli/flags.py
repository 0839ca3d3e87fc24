"""Flags that several commands share, and the spellings that they accept."""

from __future__ import annotations

import argparse
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import ortquant_fixes

_TRUTH = {**dict.fromkeys(("true", "yes", "on", "1"), True), **dict.fromkeys(("false", "no", "off", "0", ""), False)}


def add_flag(parser: argparse.ArgumentParser, name: str, **options: Any) -> None:
    """Add a flag that can be written with dashes or with underscores."""
    parser.add_argument(*dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]), **options)


def boolean(word: str) -> bool:
    if word.lower() not in _TRUTH:
        raise argparse.ArgumentTypeError(f"expected True or False, got {word!r}")
    return _TRUTH[word.lower()]


def positive(word: str) -> float:
    if not float(word) > 0:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {word!r}")
    return float(word)


def spell_out_switches(words: Sequence[str], switches: Collection[str]) -> list[str]:
    """Add `=true` to each switch that has no value, so that it does not take the following path for one."""

    def is_bare(word: str, following: str) -> bool:
        return word.startswith("--") and word[2:].replace("-", "_") in switches and following.lower() not in _TRUTH

    return [
        f"{word}=true" if is_bare(word, after) else word for word, after in zip(words, [*words[1:], "-"], strict=False)
    ]


def add_library_flag(parser: argparse.ArgumentParser) -> None:
    add_flag(
        parser, "custom_ops_library", action="append", default=[], metavar="PATH", help="may be given several times"
    )


def start(arguments: argparse.Namespace) -> None:
    ortquant_fixes.install()
    for path in arguments.custom_ops_library:
        ortquant_fixes.register_custom_ops_library(path)


def add_measuring_flags(parser: argparse.ArgumentParser, target_help: str) -> None:
    formats = "a folder of .npz files or of test_data_set_* folders, one .npz or .npy, or file.py:function"
    add_flag(parser, "data", type=Path, metavar="PATH", help=f"samples: {formats}")
    application = (
        "for a folder of models: takes the folder, and returns a function from one input of --data to its answer"
    )
    add_flag(parser, "app", metavar="FILE.py:FUNCTION", help=application)
    targets = (
        "top1=0.98, cosine=0.99, sqnr=30, detections=0.9, text=0.95, mask=0.9, accuracy_drop=0.01, "
        "perplexity_rise=0.02, with --app also wer=0.1 or equal=0.95, or a number for --metric. "
        "Settings follow after commas, as in mask=0.9,threshold=0.3"
    )
    add_flag(parser, "target", metavar="METRIC=VALUE", help=f"{target_help}: {targets}")
    add_flag(parser, "metric", metavar="FILE.py:FUNCTION", help="a metric of your own; higher is better")
    add_flag(parser, "outputs", nargs="+", metavar="NAME", help="the outputs to judge (default: all)")
    profiles = ("cpu", "arm", "tensorrt", "qnn")
    add_flag(parser, "profile", type=str.lower, choices=profiles, default="cpu", help="where the model is to run")
    add_flag(parser, "threads", type=int, default=1, metavar="N", help="threads to measure speed with (default 1)")
    add_flag(parser, "json", action="store_true", help="print the findings as JSON")
    add_flag(parser, "report", type=Path, metavar="FILE.html", help="also write them as one page")
    add_library_flag(parser)


def model_files(*paths: Path) -> list[Path]:
    """Return the paths, with each folder replaced by the models in it."""
    return [file for path in paths for file in (sorted(path.rglob("*.onnx")) if path.is_dir() else [path])]
