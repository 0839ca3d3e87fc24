"""Prepare a model for quantization: shape inference, basic optimizations and, if asked for, equalization."""

from __future__ import annotations

import argparse
import importlib
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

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
_MADE_UP_SAMPLES = 32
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
    flags.add_flag(parser, "equalize", action="store_true", help="equalize also without --data, on made-up inputs")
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


def _preprocess_and_equalize(source: str, output: Path, data: str | None, options: dict[str, Any]) -> str:
    """Write the equalized model once it is checked, and return what was done, in one line."""
    import onnx

    from ortquant_fixes.passes.equalization.equalize import equalized
    from ortquant_fixes.passes.model_and_samples import opened
    from ortquant_fixes.storage import saving
    from ortquant_fixes.storage.data_files import require_inside

    external = saving.External.of(options)
    if external and external.location and external.one_file:
        require_inside(external.location, output)
    # The samples are read first, so that a mistake in them shows early.
    with opened(source, output, data, needs_samples=False) as files:
        weights, prepared = files.weights, files.weights.new_path()
        one_file = {"save_as_external_data": True, "all_tensors_to_one_file": True, "external_data_location": None}
        _preprocess(source, str(prepared), options | one_file)
        model = onnx.load(prepared, load_external_data=False)  # Its data is in the store's folder already.
        weights.settle(model)
        model = weights.set_aside(model)
        result, report = equalized(model, files.samples if data else _made_up_samples(model, weights), weights)
        saving.save(result, output, weights, external, files.source)
    return report.summary if data else f"{report.summary} The inputs were made up from the graph."


def _made_up_samples(model: Any, weights: Any) -> Any:
    from ortquant_fixes.accuracy.check import Check, limits_for_made_up_inputs
    from ortquant_fixes.samples.sources import Samples

    check = Check(model, weights, limits=limits_for_made_up_inputs(model))
    feeds = []
    with suppress(OrtQuantError):  # A run has crashed, or has passed its limits.
        if check.is_possible:
            check.make_up_samples(model.graph)
            made_up = Samples.of(sample.feed for sample in check.samples).spread(_MADE_UP_SAMPLES)
            feeds = [feed for feed in made_up if check.run_float(feed)]
    if not feeds:
        raise OrtQuantError("No inputs could be made up that this model runs on. Give real samples with --data.")
    return Samples.of(feeds)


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
    if arguments.data is None and not arguments.equalize:
        _preprocess(source, output, options)
    else:
        print(_preprocess_and_equalize(source, Path(output), arguments.data, options))
    seconds = time.perf_counter() - start
    summary = f": {summarize(Path(output))}" if Path(output).is_file() else ""
    print(printable(f"Wrote {output} in {seconds:.1f} s{summary}."))
    return 0
