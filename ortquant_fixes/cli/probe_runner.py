"""Run the probes in a child process, as onnxruntime can crash in native code and take its process down."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ortquant_fixes
from ortquant_fixes.fixes import catalogue, diagnosis


def run_probes(with_fixes: bool) -> list[bool | None]:
    """Return, for each fix, whether its probe shows the fault. A crash counts as the fault."""
    outcomes: list[bool | None] = []
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "outcomes.jsonl")
        while len(outcomes) < len(catalogue.CATALOGUE):
            log.write_text("", "utf-8")
            job = json.dumps([with_fixes, len(outcomes), str(log)])
            subprocess.run([sys.executable, "-m", __name__, job], env=environment, stdout=subprocess.DEVNULL)
            outcomes += map(json.loads, log.read_text("utf-8").splitlines())
            if len(outcomes) < len(catalogue.CATALOGUE):
                outcomes.append(True)
    return outcomes


def _log_outcomes(with_fixes: bool, first: int, log: str) -> None:
    if with_fixes:
        ortquant_fixes.install()
    with open(log, "w", encoding="utf-8") as file:
        for fix in catalogue.CATALOGUE[first:]:
            print(json.dumps(diagnosis.shows_fault(fix)), file=file, flush=True)


if __name__ == "__main__":
    _log_outcomes(*json.loads(sys.argv[1]))
