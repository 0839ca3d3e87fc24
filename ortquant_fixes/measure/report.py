"""Format a result, as rows for the terminal and as one self-contained HTML page."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ortquant_fixes.errors import listing
from ortquant_fixes.measure.plots import Point, error_plot, harm_plot, text, tradeoff_plot
from ortquant_fixes.measure.results import CompareResult, Comparison, QuantizeResult
from ortquant_fixes.measure.verdict import MET, NOT_SHOWN
from ortquant_fixes.storage.transaction import whole_file

_STYLE = """
:root { color-scheme: light dark; --faint: #8884; --good: #1a8c4a; --bad: #d1432b; --plain: #3b76c4 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 800px; margin: 2em auto; padding: 0 1em }
body { overflow-wrap: anywhere }
h1 { font-size: 1.25em; border-left: 6px solid var(--plain); padding-left: .6em }
h1.good { border-color: var(--good) } h1.unsure { border-color: #d99a1c } h1.bad { border-color: var(--bad) }
h2 { font-size: 1.1em; margin-top: 1.8em } table { border-collapse: collapse; width: 100% }
td, th { text-align: left; padding: .25em .8em .25em 0; border-bottom: 1px solid var(--faint); vertical-align: top }
th, td:not(.long) { white-space: nowrap } pre { background: var(--faint); padding: 1em; white-space: pre-wrap }
svg text { fill: currentColor; font-size: 12px } .grid { stroke: var(--faint) }
.line, .whisker, .bar { fill: none; stroke: var(--plain) } .bar.bad { stroke: var(--bad); stroke-width: 2 }
.rule { stroke: currentColor; stroke-dasharray: 4 4 } .point { fill: var(--plain) }
circle.good { fill: var(--good) } circle.bad { fill: var(--bad) }
"""
_FORMATS = {
    "top1": "top-1 {:.1%}",
    "cosine": "cosine {:.4f}",
    "sqnr": "SQNR {:.1f} dB",
    "accuracy_drop": "accuracy drop {:.2%}",
    "perplexity_rise": "perplexity rise {:.2%}",
    "detections": "F1 of the objects {:.3f}",
    "text": "text {:.1%}",
    "mask": "overlap {:.3f}",
    "wer": "word error rate {:.1%}",
    "equal": "{:.1%} equal",
}


def size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _speed(ratio: float | None, interval: Sequence[float] | None) -> str:
    return f"{ratio:.2f}x ({interval[0]:.2f} to {interval[1]:.2f})" if ratio and interval else ""


def scores(by_metric: Mapping[str, float | None]) -> str:
    """Return the scores of one output in words."""
    known = ((name, value) for name, value in by_metric.items() if value is not None)
    return ", ".join(_FORMATS[n].format(value) if n in _FORMATS else f"{n} {value:.4g}" for n, value in known)


def _sizes(before: int, after: int) -> str:
    return f"{size(before)} -> {size(after)} ({after / before:.0%})"


def facts(result: CompareResult) -> list[tuple[str, str]]:
    found, rows, reasons = result.comparison, [], ""
    for model in found.models:
        recipe = f"; {model.recipe}" if model.recipe else ""
        rows.append(("Model", f"{model.path}: {_sizes(model.float_bytes, model.quantized_bytes)}{recipe}"))
    if isinstance(result, QuantizeResult) and not found.models:
        rows.append(("Recipe", result.recipe))
        reasons = "; ".join(f"{count}: {reason}" for reason, count in result.float_reasons.items())
    rows.append(("Size", _sizes(found.float_bytes, found.quantized_bytes)))
    for name, by_metric in found.agreement.items():
        figures = scores(by_metric)
        rows.append(("Agreement", f"{name}: {figures or 'not comparable; see the notes'} ({found.samples} samples)"))
    if found.assumptions:
        hint = " To correct a setting, add it to the target after a comma." if result.target else ""
        rows.append(("Assumed", " ".join(found.assumptions) + hint))
    if found.speedup is not None:
        rows.append(("Speed", f"{_speed(found.speedup, found.speedup_interval)} of float's"))
    counts = f"{found.quantized_nodes} Conv, MatMul and Gemm nodes quantized, {found.float_nodes} left in float"
    rows.append(("Nodes", counts + (f" ({reasons})" if reasons else "")))
    if found.speedup is not None or found.unfused_nodes:
        rows.append(("Not fused", listing(found.unfused_nodes) or "none"))
    scales = [f"{name} = {value}" for name, value in found.absurd_scales.items()]
    rows.append(("Absurd scales", listing(scales) or "none"))
    return [*rows, *(("Breaks a rule", rule) for rule in found.broken_rules), *(("Note", n) for n in found.notes)]


def advice(found: Comparison) -> list[tuple[str, str]]:
    return [row for each in found.advice for row in (("Cause", each.cause), ("Cure", each.cure))]


def _table(header: Sequence[str], rows: Iterable[Sequence[object]], long: int) -> str:
    head = "".join(f"<th>{text(name)}</th>" for name in header)
    cells = (
        "".join(f"<td{' class=long' if i == long else ''}>{text(cell)}</td>" for i, cell in enumerate(row))
        for row in rows
    )
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in (head, *cells) if row) + "</table>"


def _candidates(result: QuantizeResult, metric: str) -> list[str]:
    by_speed = result.objective == "speed" and result.comparison.speedup is not None and not result.comparison.models
    points, rows = [], []
    for number, each in enumerate(result.candidates, 1):
        share = each.bytes / result.comparison.float_bytes
        cost, interval = (each.speedup or 0, each.speedup_interval) if by_speed else (share, None)
        if each.score is not None:
            points.append(Point(str(number), each.recipe, cost, each.score, each.chosen, each.bound, interval))
        score, bound = ("" if value is None else f"{value:.4g}" for value in (each.score, each.bound))
        name = f"{each.recipe} (chosen)" if each.chosen else each.recipe
        rows.append((number, name, score, bound, _speed(each.speedup, each.speedup_interval), f"{share:.0%}"))
    cost_title = "speed against float" if by_speed else "size against float"
    return [
        "<h2>The candidates</h2>",
        f"<p>Measured on the {len(result.selection_samples)} samples that chose among them, and not on those of the "
        f"verdict.{' A whisker ends at the 95% bound.' * (len(rows) > 1)}</p>",
        tradeoff_plot(points, cost_title, metric, result.target_value) if len(rows) > 1 else "",
        _table(("", "Recipe", metric, "Bound", "Speed" * any(row[4] for row in rows), "Size"), rows, 1),
    ]


def _errors(found: Comparison) -> list[str]:
    parts = []
    if found.worst_tensors:
        worst = [
            (rank, each.name, each.op_type, f"{each.output_sqnr:.1f} dB", f"{each.sqnr:.1f} dB")
            for rank, each in enumerate(found.worst_tensors, 1)
        ]
        parts = [
            "<h2>The tensors that harm the outputs most</h2>",
            "<p>Each bar is the noise in the outputs when only that tensor's own error is added to the float model. "
            "The tallest are the first to keep at a higher precision.</p>",
            harm_plot(found.tensors, found.worst_tensors),
            _table(("", "Tensor", "From", "Outputs' SQNR", "Its own SQNR"), worst, 1),
        ]
    return [
        *parts,
        "<h2>The error through the network</h2>",
        "<p>Each tensor's SQNR against float, with all the error that has built up before it. A low value alone does "
        "not make a tensor harmful.</p>",
        error_plot(found.tensors),
    ]


def write_page(path: Path, result: CompareResult) -> None:
    mood = {MET: "good", NOT_SHOWN: "unsure"}.get(result.outcome or "", "plain" if result.ok else "bad")
    parts = [f'<h1 class="{mood}">{text(result.verdict)}</h1>', _table((), facts(result), 1)]
    if result.comparison.advice:
        parts += ["<h2>Causes and cures</h2>", _table((), advice(result.comparison), 1)]
    if changed := result.comparison.changed_answers:
        pairs = [
            row for each in changed for row in ((each.input, "float", each.expected), ("", "quantized", each.actual))
        ]
        parts += ["<h2>The answers that changed most</h2>", _table(("Input", "Models", "Answer"), pairs, 2)]
    if isinstance(result, QuantizeResult) and result.target:
        parts += _candidates(result, result.target)
    if result.comparison.tensors:
        parts += _errors(result.comparison)
    if isinstance(result, QuantizeResult) and result.script:
        parts += ["<h2>The same as a program</h2><pre>", "\n".join(map(text, result.script.split("\n"))), "</pre>"]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>Quantization report</title>'
    page = (
        f'<!doctype html><html lang="en"><head>{head}<style>{_STYLE}</style></head><body>{"".join(parts)}</body></html>'
    )
    try:
        with whole_file(path) as draft:
            draft.write_text(page, "utf-8")
    except OSError as error:
        raise OSError(error.errno, f"Cannot write '{path}', which is left as it was: {error.strerror}") from error
