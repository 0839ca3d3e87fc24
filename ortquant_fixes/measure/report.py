"""Findings in words, for the terminal and as one self-contained HTML page."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from ortquant_fixes.errors import listing
from ortquant_fixes.graph.transaction import whole_file
from ortquant_fixes.measure.comparison import Comparison
from ortquant_fixes.measure.plots import error_plot, text, tradeoff_plot
from ortquant_fixes.search.search import QuantizeResult

_STYLE = """
:root { color-scheme: light dark; --faint: #8884; --good: #1a8c4a; --bad: #d1432b; --plain: #3b76c4 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 800px; margin: 2em auto; padding: 0 1em }
body { overflow-wrap: anywhere }
h1 { font-size: 1.35em; border-left: 6px solid var(--good); padding-left: .6em } h1.bad { border-color: var(--bad) }
h2 { font-size: 1.1em; margin-top: 1.8em } table { border-collapse: collapse; width: 100% }
td, th { text-align: left; padding: .25em .8em .25em 0; border-bottom: 1px solid var(--faint); vertical-align: top }
th, td:not(.long) { white-space: nowrap } pre { background: var(--faint); padding: 1em; white-space: pre-wrap }
svg text { fill: currentColor; font-size: 12px } .grid { stroke: var(--faint) }
.line { fill: none; stroke: var(--plain) }
.rule { stroke: currentColor; stroke-dasharray: 4 4 } .point { fill: var(--plain) }
circle.good { fill: var(--good) } circle.bad { fill: var(--bad) }
"""
_FORMATS = {"top1": "top-1 {:.1%}", "cosine": "cosine {:.4f}", "sqnr": "SQNR {:.1f} dB"}


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def facts(comparison: Comparison, result: QuantizeResult | None = None) -> list[tuple[str, str]]:
    rows = [("Recipe", result.recipe)] if result else []
    ratio = comparison.quantized_bytes / comparison.float_bytes
    rows.append(("Size", f"{size(comparison.float_bytes)} -> {size(comparison.quantized_bytes)} ({ratio:.0%})"))
    for name, scores in comparison.agreement.items():
        figures = ", ".join(_FORMATS[key].format(value) for key, value in scores.items() if value is not None)
        rows.append(("Agreement", f"{name}: {figures} ({comparison.samples} samples)"))
    if comparison.speedup is not None:
        rows.append(("Speed", f"{comparison.speedup:.2f}x float"))
    reasons = "; ".join(f"{count}: {reason}" for reason, count in result.float_reasons.items()) if result else ""
    counts = (
        f"{comparison.quantized_nodes} Conv, MatMul and Gemm nodes quantized, {comparison.float_nodes} left in float"
    )
    rows.append(("Nodes", counts + (f" ({reasons})" if reasons else "")))
    rows.append(("Not fused", listing(comparison.unfused_nodes) or "none"))
    rows.append(
        ("Absurd scales", listing([f"{name} = {value}" for name, value in comparison.absurd_scales.items()]) or "none")
    )
    return rows + [("Note", note) for note in comparison.notes]


def _cosines(comparison: Comparison) -> list[float]:
    return [scores["cosine"] for scores in comparison.agreement.values() if scores["cosine"] is not None]


def verdict(comparison: Comparison) -> tuple[bool, str]:
    """For a model that comes with no target."""
    cosines = _cosines(comparison)
    speed, worst = comparison.speedup or 1, min(cosines, default=1)
    closeness = "is close to" if worst >= 0.99 else "differs noticeably from" if worst >= 0.9 else "is far from"
    figure = f" (cosine {worst:.4f})" if cosines else ""
    pace = f"runs at {speed:.2f}x its speed" + (", which is slower" if speed < 1 else "")
    scales = f" It has {len(comparison.absurd_scales)} absurd scales." if comparison.absurd_scales else ""
    return (
        worst >= 0.99 and speed >= 1 and not scales,
        f"The quantized model {closeness} float{figure} and {pace}.{scales}",
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[object]], long: int) -> str:
    head = "".join(f"<th>{name}</th>" for name in header)
    cells = (
        "".join(f"<td{' class=long' * (i == long)}>{text(cell)}</td>" for i, cell in enumerate(row)) for row in rows
    )
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in (head, *cells) if row) + "</table>"


def write_page(path: Path, comparison: Comparison, result: QuantizeResult | None = None) -> None:
    ok, headline = (result.ok, result.verdict) if result else verdict(comparison)
    parts = [f'<h1 class="{"good" if ok else "bad"}">{text(headline)}</h1>', _table((), facts(comparison, result), 1)]
    if comparison.samples:
        parts += ["<h2>The error through the network</h2>", error_plot(comparison.tensors, comparison.worst_tensors)]
    if result and result.target:
        trials = result.candidates
        points = [(each.speedup, each.score or 0, each.chosen, each.recipe) for each in trials]
        rows = [
            (i, name + " (chosen)" * chosen, f"{y:.4g}", f"{x:.2f}x")
            for i, (x, y, chosen, name) in enumerate(points, 1)
        ]
        parts += [
            "<h2>Candidates: accuracy against speed</h2>",
            tradeoff_plot(points, result.target, result.target_value),
        ]
        parts.append(_table(("", "Recipe", text(result.target), "Speed"), rows, 1))
    elif cosines := _cosines(comparison):
        points = [(1, 1, False, "float"), (comparison.speedup or 1, min(cosines), True, "quantized")]
        parts += ["<h2>Accuracy against speed: float (1) and quantized (2)</h2>", tradeoff_plot(points, "cosine", None)]
    if comparison.worst_tensors:
        worst = [(t.name, t.op_type, f"{t.lost:.1f} dB", f"{t.sqnr:.1f} dB") for t in comparison.worst_tensors]
        parts += ["<h2>The tensors that lose most</h2>", _table(("Tensor", "From", "Lost here", "SQNR"), worst, 0)]
    if result:
        parts += ["<h2>The same with onnxruntime</h2><pre>", "\n".join(map(text, result.script.split("\n"))), "</pre>"]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>Quantization report</title>'
    head += f"<style>{_STYLE}</style>"
    with whole_file(path) as draft:
        draft.write_text(
            f'<!doctype html><html lang="en"><head>{head}</head><body>{"".join(parts)}</body></html>', "utf-8"
        )
