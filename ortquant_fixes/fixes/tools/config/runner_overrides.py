"""The runner's file of overrides may hold every kind of override. A `quant_type` is a name, such as "QUInt16"."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.config import calls
from ortquant_fixes.patching.fix import Fix, Kind, Patch


def _quant_type(text: object) -> Any:
    by_name = {kind.name.lower(): kind for kind in probing.upstream().QuantType}
    if (kind := by_name.get(str(text).lower().removeprefix("quanttype."))) is None:
        raise OrtQuantError(f"An override has the unknown quant_type {text!r}. Use one of {', '.join(by_name)}.")
    return kind


def _as_float32(value: Any) -> Any:
    return np.array(value, np.float32)


def _override(entry: dict[str, Any]) -> dict[str, Any]:
    readers: dict[str, Any] = dict.fromkeys(("scale", "rmin", "rmax"), _as_float32)
    readers.update(zero_point=np.array, quant_type=_quant_type, convert=_override, recv_nodes=set)
    return {key: readers[key](value) if key in readers else value for key, value in entry.items()}


def _read(_proceed: Any, file: Any) -> dict[str, list[dict[str, Any]]]:
    table = json.loads(Path(file).read_bytes()) if file else {}
    lists = table.values() if isinstance(table, dict) else [None]
    if not all(isinstance(each, list) and all(isinstance(entry, dict) for entry in each) for each in lists):
        example = '{"x": [{"scale": 0.1, "zero_point": 128}]}'
        raise OrtQuantError(f"'{file}' must give each tensor a list of overrides, as in {example}.")
    return {name: [_override(entry) for entry in entries] for name, entries in table.items()}


def _probe() -> bool:
    Path("overrides.json").write_text('{"x": [{"symmetric": true}]}', "utf-8")
    flags = "--tensor_quant_overrides", "overrides.json"
    return calls.has_runner() and probing.differs(calls.one_layer(), calls.run(calls.one_layer(), *flags))


FIX = Fix(
    name="runner-overrides",
    kind=Kind.CORRECTNESS,
    fault="`static_quantize_runner` crashes on any override but a scale with a zero point.",
    releases=seams.RUNNER_RELEASES,
    probe=_probe,
    cure=(Patch(seams.late(seams.RUNNER, "get_tensor_quant_overrides", "file"), _read, replaces=True),),
    fallback=(),
)
