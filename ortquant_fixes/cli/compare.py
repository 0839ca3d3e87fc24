"""Measure any quantized model against its float model."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from pathlib import Path

from ortquant_fixes.cli import findings, flags

_WORST_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("float", type=Path, metavar="FLOAT")
    parser.add_argument("quantized", type=Path, metavar="QUANTIZED")
    flags.add_measuring_flags(parser, needs_data=True)


def run(arguments: argparse.Namespace) -> int:
    from ortquant_fixes.measure import comparison, report

    findings.require_report_path(arguments.report, arguments.float, arguments.quantized, arguments.data)
    flags.start(arguments)
    result = comparison.compare(arguments.float, arguments.quantized, arguments.data, arguments.threads)
    _, verdict = report.verdict(result)
    if arguments.report:
        report.write_page(arguments.report, result)
    if arguments.json:
        findings.print_json({"verdict": verdict, "comparison": asdict(result)})
    else:
        worst = result.worst_tensors[:_WORST_SHOWN]
        losses = [
            ("Loses most", f"{each.name} ({each.op_type}): {each.lost:.1f} dB, down to {each.sqnr:.1f}")
            for each in worst
        ]
        findings.print_rows(verdict, [*report.facts(result), *losses])
    return 0
