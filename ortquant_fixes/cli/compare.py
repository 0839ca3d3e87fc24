"""Measure a quantized model, or a folder of them, against the float one."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from pathlib import Path

from ortquant_fixes.cli import findings, flags

_WORST_SHOWN = 5
_ALONE = "quantizing only this tensor gives an output SQNR of"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("float", type=Path, metavar="FLOAT")
    parser.add_argument("quantized", type=Path, metavar="QUANTIZED")
    flags.add_measuring_flags(parser, "exit with 0 only if the model is shown to meet it")


def run(arguments: argparse.Namespace) -> int:
    from ortquant_fixes.measure import comparison, report
    from ortquant_fixes.storage.overwrites import refuse_overwrites

    models = arguments.float, arguments.quantized
    refuse_overwrites(
        flags.model_files(*models), [arguments.data, arguments.metric, arguments.app], report=arguments.report
    )
    flags.start(arguments)
    options = {name: getattr(arguments, name) for name in ("app", "target", "metric", "outputs", "profile", "threads")}
    with findings.only_findings_on_stdout():
        result = comparison.compare(*models, arguments.data, **options)
    if arguments.report:
        report.write_page(arguments.report, result)
    if arguments.json:
        findings.print_json(asdict(result))
    else:
        harms = [
            ("Harms most", f"{each.name} ({each.op_type}): {_ALONE} {each.output_sqnr:.1f} dB")
            for each in result.comparison.worst_tensors[:_WORST_SHOWN]
        ]
        findings.print_rows(result.verdict, [*report.facts(result), *harms, *report.advice(result.comparison)])
    return 0 if result.ok else 1
