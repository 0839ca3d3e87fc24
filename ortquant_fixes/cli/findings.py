"""Print what `quantize` and `compare` found."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ortquant_fixes.errors import OrtQuantError, printable

JSON_VERSION = 1


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def print_json(document: dict[str, Any]) -> None:
    print(json.dumps(_finite({"version": JSON_VERSION, **document}), indent=2))


def print_rows(headline: str, rows: Iterable[tuple[str, str]]) -> None:
    print(printable(headline))
    for label, value in rows:
        print(f"  {label:<14} {printable(value)}")


def require_report_path(report: Path | None, *others: Path | None) -> None:
    from ortquant_fixes.graph.transaction import require_writable

    if report is not None:
        require_writable(report)
        if any(other and other.resolve() == report.resolve() for other in others):
            raise OrtQuantError(f"The report '{report}' would overwrite a model or the data. Choose another path.")
