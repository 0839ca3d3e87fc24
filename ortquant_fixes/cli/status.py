"""List each fix, and why it is on or off for the installed onnxruntime."""

from __future__ import annotations

import argparse
import platform
from dataclasses import asdict
from typing import Any

import ortquant_fixes
from ortquant_fixes.cli import findings, flags
from ortquant_fixes.errors import warn

_PROBED = {True: "fault", False: "ok", None: "not run"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_flag(parser, "probe", action="store_true", help="run each fix's probe, without and with the fixes")
    flags.add_flag(parser, "json", action="store_true", help="print JSON, for a bug report")


def run(arguments: argparse.Namespace) -> int:
    from ortquant_fixes.cli import probe_runner
    from ortquant_fixes.fixes import diagnosis
    from ortquant_fixes.fixes.catalogue import CATALOGUE

    probes: dict[str, dict[str, str]] = {fix.name: {} for fix in CATALOGUE}
    if arguments.probe:
        for side in ("without", "with"):
            for fix, outcome in zip(CATALOGUE, probe_runner.run_probes(side == "with"), strict=True):
                probes[fix.name][side] = _PROBED[outcome]
    ortquant_fixes.install()
    distributions, statuses = diagnosis.onnxruntime_distributions(), ortquant_fixes.status()
    if len(distributions) > 1:
        warn(f"{' and '.join(distributions)} overlap: they write the same files. Uninstall all, then install one.")
    versions = {"ortquant_fixes": ortquant_fixes.__version__, **diagnosis.versions()}
    if arguments.json:
        fixes: list[dict[str, Any]] = [{**asdict(each), "probe": probes[each.name] or None} for each in statuses]
        findings.print_json(
            {"versions": versions, "platform": platform.platform(), "distributions": distributions, "fixes": fixes}
        )
    else:
        print(", ".join(f"{name} {version}" for name, version in versions.items()))
        width = max(len(each.name) for each in statuses) + 2
        for each in statuses:
            probe = "".join(f"; {side} fixes: {outcome}" for side, outcome in probes[each.name].items())
            print(f"{'on' if each.active else 'off':<4}{each.name:<{width}}{each.kind:<13}{each.reason}{probe}")
    return int(any(each.active and probes[each.name].get("with") == _PROBED[True] for each in statuses))
