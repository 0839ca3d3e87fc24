"""Preprocess and quantize a model or a folder of them, check the result, and search for one that meets a target."""

from __future__ import annotations

import argparse
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ortquant_fixes.cli import findings, flags
from ortquant_fixes.errors import OrtQuantError

_TYPES = ("QUInt8", "QInt8", "QUInt16", "QInt16")
_SEARCH_OPTIONS = ("app", "target", "metric", "eval_data", "outputs", "objective", "profile", "time_limit", "threads")


def _choice(parser: argparse.ArgumentParser, name: str, choices: tuple[str, ...], text: str, **options: Any) -> None:
    def spelt(word: str) -> str:
        return next((choice for choice in choices if choice.lower() in (word.lower(), f"q{word.lower()}")), word)

    flags.add_flag(parser, name, type=spelt, choices=choices, help=text, **options)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", type=Path, metavar="IN")
    parser.add_argument("output", type=Path, metavar="OUT")
    flags.add_measuring_flags(parser, "search for a model that meets it")
    flags.add_flag(parser, "objective", choices=("speed", "size"), default="speed", help="what to seek (default speed)")
    flags.add_flag(
        parser,
        "eval_data",
        type=Path,
        metavar="PATH",
        help="samples for the verdict alone (default: a split of --data)",
    )
    flags.add_flag(parser, "time_limit", type=flags.positive, default=300, metavar="SECONDS", help="default 300")
    flags.add_flag(
        parser, "script", type=Path, metavar="FILE.py", help="also write a program that makes the same model"
    )
    flags.add_flag(parser, "bits", type=int, choices=(4, 8), help="store the weights in blocks, with so many bits")
    flags.add_flag(parser, "block_size", type=int, choices=(16, 32, 64, 128, 256), help="of such blocks (default 32)")
    flags.add_flag(parser, "skip_preprocess", action="store_true", help="the model is preprocessed already")
    flags.add_flag(parser, "dynamic", action="store_true", default=None, help="quantize dynamically, also with --data")
    flags.add_flag(parser, "per_channel", action=argparse.BooleanOptionalAction, help="on by default")
    flags.add_flag(parser, "reduce_range", action=argparse.BooleanOptionalAction, help="7-bit weights; on by default")
    _choice(parser, "activation_type", _TYPES, "default QUInt8")
    _choice(parser, "weight_type", _TYPES, "default QInt8")
    _choice(parser, "quant_format", ("QDQ", "QOperator"), "default QDQ")
    _choice(parser, "calibrate_method", ("MinMax", "Percentile", "Entropy"), "default: by the recipe", dest="method")
    flags.add_flag(
        parser, "op_types_to_quantize", nargs="+", dest="op_types", metavar="TYPE", help="default: by the recipe"
    )
    flags.add_flag(
        parser, "nodes_to_exclude", nargs="+", dest="exclude", metavar="NAME", help="nodes to leave in float"
    )
    flags.add_flag(
        parser, "use_external_data_format", action="store_true", dest="external_data", help="also below 2 GB"
    )


def _check_script_path(arguments: argparse.Namespace) -> None:
    from ortquant_fixes.storage.overwrites import is_same_file

    if arguments.input.is_dir():
        raise OrtQuantError("--script writes the program for one model file, and not for a folder. Leave it out.")
    if is_same_file(arguments.input, arguments.output):
        raise OrtQuantError(
            "The program of --script needs the float model, which OUT would replace. Choose another OUT."
        )
    if arguments.report and is_same_file(arguments.report, arguments.script):
        raise OrtQuantError(f"The report '{arguments.report}' would overwrite the script. Choose another path.")


def _write_script(arguments: argparse.Namespace, result: Any) -> None:
    from ortquant_fixes.search.script import preamble
    from ortquant_fixes.storage.transaction import whole_file

    reading = str(arguments.input), str(arguments.data), result.calibration_samples
    with whole_file(arguments.script) as draft:
        draft.write_text(f"{preamble(os.getcwd(), arguments.custom_ops_library, *reading)}{result.script}\n", "utf-8")


def run(arguments: argparse.Namespace) -> int:
    from ortquant_fixes.measure import report
    from ortquant_fixes.search import entry_point, recipes
    from ortquant_fixes.storage.overwrites import refuse_overwrites

    is_folder, read = arguments.input.is_dir(), [arguments.data, arguments.eval_data, arguments.metric, arguments.app]
    for path in filter(None, (arguments.report, arguments.script)):
        if is_folder and path.resolve().is_relative_to(arguments.output.resolve()):
            raise OrtQuantError(f"'{path}' lies in the output folder, which is replaced whole. Put it beside that.")
        refuse_overwrites(flags.model_files(arguments.input), read, None if is_folder else arguments.output, path)
    if arguments.script:
        _check_script_path(arguments)
    flags.start(arguments)
    given = {name: getattr(arguments, name) for name in (*recipes.OPTIONS, *_SEARCH_OPTIONS)}
    with findings.only_findings_on_stdout():
        result = entry_point.quantize_to_target(
            arguments.input, arguments.output, arguments.data, preprocess=not arguments.skip_preprocess, **given
        )
    if arguments.report:
        report.write_page(arguments.report, result)
    if arguments.script:
        _write_script(arguments, result)
    if arguments.json:
        findings.print_json(asdict(result))
    else:
        program = str(arguments.script or "--script FILE.py writes one that makes the same model")
        rows = [("Wrote", str(arguments.output)), *report.facts(result)]
        findings.print_rows(result.verdict, rows if is_folder else [*rows, ("Program", program)])
    return 0 if result.ok else 1
