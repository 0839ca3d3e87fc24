"""Prepare a model for quantization: shape inference, basic optimizations and, with --data, equalization."""

from __future__ import annotations

import argparse
import importlib
import time
from pathlib import Path
from typing import Any

from ortquant_fixes.cli import flags
from ortquant_fixes.errors import OrtQuantError, printable, warn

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
    flags.add_flag(
        parser, "data", metavar="PATH", help="samples, as for `quantize`: equalize, so that the model quantizes better"
    )
    for name, text in SWITCHES.items():
        flags.add_flag(
            parser, name, type=flags.boolean, nargs="?", const=True, default=False, metavar="BOOL", help=text
        )
    for name, (default, text) in _NUMBERS.items():
        flags.add_flag(parser, name, type=int, default=default, metavar="N", help=text)
    flags.add_flag(parser, "external_data_location", metavar="NAME", help="the name of the one external data file")
    flags.add_library_flag(parser)


def _preprocess(source: str, output: str, options: dict[str, Any]) -> None:
    importlib.import_module("onnxruntime.quantization.shape_inference").quant_pre_process(source, output, **options)


def _preprocess_and_equalize(source: str, output: Path, data: str, options: dict[str, Any]) -> str:
    """Nothing is written to `output` before the result is checked. Return what was done, in one line."""
    import onnx

    from ortquant_fixes.graph.weights import outline, scratch
    from ortquant_fixes.passes.equalization.equalize import equalized
    from ortquant_fixes.samples.inputs import Inputs
    from ortquant_fixes.samples.sources import read_samples
    from ortquant_fixes.storage import saving
    from ortquant_fixes.storage.data_files import require_inside
    from ortquant_fixes.storage.loading import load

    external = saving.External.of(options)
    if external and external.location and external.one_file:
        require_inside(external.location, output)
    with scratch() as unused:
        inputs = Inputs(outline(load(source, unused)))
    with scratch() as weights:
        # The samples come first, so that a slip in them shows before the long work.
        samples, prepared = read_samples(data, inputs, weights.folder), weights.new_path()
        one_file = {"save_as_external_data": True, "all_tensors_to_one_file": True, "external_data_location": None}
        _preprocess(source, str(prepared), options | one_file)
        model = onnx.load(prepared, load_external_data=False)  # Its data is in the store's folder already.
        weights.settle(model)
        result, report = equalized(weights.set_aside(model), samples, weights)
        if output.exists():  # Saving clears away an earlier result's data files, unless it knows them as the input's.
            load(source, weights)
        saving.save(result, output, weights, external, Path(source))
    for notice in inputs.notices:
        warn(notice)
    return report.summary


def run(arguments: argparse.Namespace) -> int:
    from ortquant_fixes.graph.snapshot import summarize
    from ortquant_fixes.storage.overwrites import refuse_overwrites

    paths = list(arguments.paths)
    source, output = (given or (paths.pop(0) if paths else None) for given in (arguments.input, arguments.output))
    if not source or not output or paths:
        raise OrtQuantError("Give one input and one output: IN OUT, or --input IN --output OUT.")
    flags.start(arguments)
    refuse_overwrites([Path(source)], [arguments.data], output=Path(output))
    options = {name: getattr(arguments, name) for name in (*SWITCHES, *_NUMBERS, "external_data_location")}
    start = time.perf_counter()
    if arguments.data is None:
        _preprocess(source, output, options)
    else:
        print(_preprocess_and_equalize(source, Path(output), arguments.data, options))
    seconds = time.perf_counter() - start
    summary = f": {summarize(Path(output))}" if Path(output).is_file() else ""
    print(printable(f"Wrote {output} in {seconds:.1f} s{summary}."))
    return 0
