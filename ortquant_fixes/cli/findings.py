"""Print what `quantize` and `compare` found."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any

from ortquant_fixes.errors import printable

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


def only_findings_on_stdout() -> AbstractContextManager[object]:
    """Send what the user's own code prints to standard error, so that it does not end up in the JSON."""
    return redirect_stdout(sys.stderr)
