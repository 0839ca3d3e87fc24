"""Time and peak memory of preprocessing plus quantization. measuring.py describes the sides that are compared.

    python benchmarks/speed.py [--zoo FOLDER] [JOB ...]
    python benchmarks/speed.py --growth FILE.svg
    python benchmarks/speed.py --repairs [NAME ...] [--format FORMAT]
    python benchmarks/speed.py --samples

Leave PyTorch out of the environment: onnxruntime's tools import it, which adds 180 MiB to every side.
"""

import argparse
from pathlib import Path

import growth
import hazards
import onnx
import synthetic
import zoo
from measuring import FORMATS, Cost, measure, print_row

SIDES = ("upstream", "ours", "floor", "nncf")
PER_CHANNEL = {"per_channel": True}
PERCENTILE = growth.METHODS["Percentile"]
# For each job, a function that builds its model and samples, and the options of quantize_static.
JOBS = {
    "deep": (lambda: synthetic.residual(1800, 4, 8, 8), {}),
    "heavy": (lambda: synthetic.feed_forward(12, 768, 8), PER_CHANNEL),
    "percentile": (lambda: synthetic.residual(36, 32, 56, 64), PERCENTILE),
    "percentile-memory": (lambda: synthetic.residual(36, 32, 56, 256), PERCENTILE),
    "asymmetric": (lambda: synthetic.residual(36, 32, 56, 64), growth.METHODS["Percentile, asymmetric"]),
    "entropy": (lambda: synthetic.residual(36, 32, 56, 64), growth.METHODS["Entropy"]),
    "two-passes": (
        lambda: synthetic.residual(36, 32, 56, 64),
        {**PERCENTILE, "extra_options": {"CalibPercentile": 99}},
    ),
    "large-activations": (lambda: synthetic.residual(36, 32, 256, 8), {}),
}
REAL = ("resnet50", "minilm", "distilbert")


def table(jobs, sides, runs):
    figures = [f"{side}: {unit}" for unit in ("s", "MiB") for side in sides]
    print_row("Job", *figures, "Upstream's time over ours", "Ours over the floor", "Same bytes", is_header=True)
    for name, (build, options) in jobs.items():
        found = measure(*build(), options, sides, runs)
        seconds = [f"{cost.seconds:.2f}" if isinstance(cost, Cost) else cost for cost in found.values()]
        peaks = [f"{cost.mebibytes:.0f}" if isinstance(cost, Cost) else "" for cost in found.values()]
        theirs, ours, floor = found.get("upstream"), found.get("ours"), found.get("floor")
        gain = over_floor = same = ""
        if isinstance(theirs, Cost) and isinstance(ours, Cost):
            gain, same = f"{theirs.seconds / ours.seconds:.1f}", "yes" if theirs.digest == ours.digest else "no"
        if isinstance(ours, Cost) and isinstance(floor, Cost):
            over_floor = f"{ours.seconds / floor.seconds:.1f}"
        print_row(name, *seconds, *peaks, gain, over_floor, same)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join([*JOBS, *REAL]))
    parser.add_argument("--zoo", type=Path, help="the folder that zoo.py filled, for the real models")
    parser.add_argument("--runs", type=int, default=3, help="each figure is the median of this many runs")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES[:3]), help="nncf must be installed")
    parser.add_argument("--growth", type=Path, metavar="FILE.svg", help="plot time against the number of nodes")
    parser.add_argument("--repairs", nargs="*", choices=hazards.LAYERS, help="growth where every layer needs a repair")
    parser.add_argument("--format", choices=FORMATS, default="QDQ", help="for --repairs")
    parser.add_argument("--samples", action="store_true", help="peak memory against the number of samples")
    arguments = parser.parse_args()
    if arguments.growth:
        return growth.with_nodes(arguments.growth, arguments.runs)
    if arguments.repairs is not None:
        return growth.with_repairs(arguments.repairs, arguments.format, arguments.runs)
    if arguments.samples:
        return growth.with_samples()
    jobs = dict(JOBS)
    for name in REAL if arguments.zoo else ():
        folder = arguments.zoo / name
        jobs[name] = (lambda folder=folder: (onnx.load(folder / "model.onnx"), zoo.samples(folder, 0, 8)), PER_CHANNEL)
    return table({name: jobs[name] for name in arguments.jobs or jobs}, arguments.sides, arguments.runs)


if __name__ == "__main__":
    main()
