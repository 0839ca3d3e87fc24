"""Prepare a model for quantization: shape inference and onnxruntime's basic optimizations."""

from __future__ import annotations

import argparse
import importlib
import time
from pathlib import Path

from ortquant_fixes.cli import flags
from ortquant_fixes.errors import OrtQuantError, printable

SWITCHES = {
    "skip_optimization": "do not run onnxruntime's optimizer",
    "skip_onnx_shape": "do not run onnx's shape inference",
    "skip_symbolic_shape": "do not run symbolic shape inference",
    "auto_merge": "take symbolic sizes that meet in an operator to be equal",
    "guess_output_rank": "give an unknown operator's result the rank of its first input",
    "save_as_external_data": "write the weights to external data files",
    "all_tensors_to_one_file": "use one external data file",
}
_NUMBERS = {
    "int_max": (2**31 - 1, "the index from which a Slice counts as unbounded"),
    "verbose": (0, "0 to 3: how much shape inference logs"),
    "external_data_size_threshold": (1024, "the size in bytes from which a tensor is external"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="IN and OUT: the float model, and the result")
    flags.add_flag(parser, "input", help="another way to give IN")
    flags.add_flag(parser, "output", help="another way to give OUT")
    for name, text in SWITCHES.items():
        flags.add_flag(
            parser, name, type=flags.boolean, nargs="?", const=True, default=False, metavar="BOOL", help=text
        )
    for name, (default, text) in _NUMBERS.items():
        flags.add_flag(parser, name, type=int, default=default, metavar="N", help=text)
    flags.add_flag(parser, "external_data_location", metavar="NAME", help="the name of the one external data file")
    flags.add_library_flag(parser)


def run(arguments: argparse.Namespace) -> int:
    from ortquant_fixes.graph.summary import summarize

    paths = list(arguments.paths)
    source, output = (given or (paths.pop(0) if paths else None) for given in (arguments.input, arguments.output))
    if not source or not output or paths:
        raise OrtQuantError("Give one input and one output: IN OUT, or --input IN --output OUT.")
    flags.start(arguments)
    options = {name: getattr(arguments, name) for name in (*SWITCHES, *_NUMBERS, "external_data_location")}
    start = time.perf_counter()
    importlib.import_module("onnxruntime.quantization.shape_inference").quant_pre_process(source, output, **options)
    seconds = time.perf_counter() - start
    print(
        printable(
            f"Wrote {output} in {seconds:.1f} s" + (f": {summarize(Path(output))}." if Path(output).is_file() else ".")
        )
    )
    return 0
