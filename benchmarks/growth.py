"""How time grows with the nodes, and memory with the samples. `speed.py` runs these."""

import math

import hazards
import synthetic
from measuring import FORMATS, measure, median, print_row

SMALL, LARGE = 1800, 18000
METHODS = {
    "MinMax": {},
    "MinMax, moving average": {"extra_options": {"CalibMovingAverage": True}},
    "Entropy": {"calibrate_method": "Entropy"},
    "Percentile": {"calibrate_method": "Percentile"},
    "Percentile, asymmetric": {"calibrate_method": "Percentile", "extra_options": {"CalibTensorRangeSymmetric": False}},
    "Distribution": {"calibrate_method": "Distribution"},
}


def _seconds(jobs, side, runs):
    """The median time of each job. The jobs take turns, so that a slow spell of the machine affects them all."""
    rounds = [[measure(*job, [side])[side] for job in jobs] for _ in range(runs)]
    return [median(costs).seconds for costs in zip(*rounds, strict=True)]


def _plot(curves):
    """An SVG picture with logarithmic axes. Each curve maps a number of nodes to seconds."""

    def place(nodes, seconds):
        return 60 + 200 * math.log10(nodes / 100), 280 - 65 * math.log10(seconds / 0.01)

    parts = [
        f'<text x="{place(n, 1)[0]:.0f}" y="305" text-anchor="middle">{n:,} nodes</text>' for n in (100, 1000, 10000)
    ]
    for seconds in (0.01, 0.1, 1, 10, 100):
        y = place(100, seconds)[1]
        parts.append(f'<path d="M60 {y:.0f}H520" stroke="#ddd"/><text x="8" y="{y + 4:.0f}">{seconds:g} s</text>')
    colours = ("#d43", "#27b", "#2a5", "#a6c", "#777")
    for index, ((title, curve), colour) in enumerate(zip(curves.items(), colours, strict=True)):
        points = " ".join("{:.0f},{:.0f}".format(*place(*pair)) for pair in curve.items())
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<text x="530" y="{40 + 20 * index}" fill="{colour}">{title}</text>')
    frame = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 650 320" font-family="sans-serif" font-size="13"'
    return f'<svg {frame}><rect width="650" height="320" fill="white"/>{"".join(parts)}</svg>\n'


def with_nodes(plot_path, runs):
    lines = {
        "Upstream, QDQ": ("upstream", {}),
        **{f"Ours, {name}": ("ours", options) for name, options in FORMATS.items()},
        "Floor": ("floor", {}),
    }
    sizes, curves = (SMALL // 10, SMALL, LARGE), {}
    print_row("", *(f"{size:,} nodes" for size in sizes), "Last step", is_header=True)
    for title, (side, options) in lines.items():
        own_sizes = sizes[:2] if side == "upstream" else sizes  # The largest would take it hours.
        times = _seconds([(*synthetic.residual(size, 4, 8, 8), options) for size in own_sizes], side, runs)
        curves[title] = dict(zip(own_sizes, times, strict=True))
        cells = [f"{curves[title][size]:.2f} s" if size in own_sizes else "not run" for size in sizes]
        print_row(title, *cells, f"{times[-1] / times[-2]:.1f}x")
    plot_path.write_text(_plot(curves))


def with_repairs(names, form, runs):
    print_row("Every layer has", f"{SMALL:,} nodes", f"{LARGE:,} nodes", "Growth", is_header=True)
    for name in names or hazards.LAYERS:
        built = (hazards.build(name, size) for size in (SMALL, LARGE))
        jobs = [(model, feeds, options | FORMATS[form]) for model, feeds, options in built]
        small, large = _seconds(jobs, "ours", runs)
        print_row(name, f"{small:.1f} s", f"{large:.1f} s", f"{large / small:.1f}x")


def with_samples():
    counts = (16, 256)
    print_row("Method", *(f"{count:,} samples" for count in counts), is_header=True)
    for title, options in METHODS.items():
        costs = (measure(*synthetic.residual(36, 32, 56, count), options, ["ours"])["ours"] for count in counts)
        print_row(title, *(f"{cost.mebibytes:.0f} MiB" for cost in costs))
