"""Time and peak memory of preprocessing plus quantization: upstream, with the fixes, the floor and, if installed, NNCF.

    python benchmarks/speed.py [--zoo FOLDER] [JOB ...]
    python benchmarks/speed.py --growth docs/growth.svg
    python benchmarks/speed.py --repairs [NAME ...] [--format FORMAT]
    python benchmarks/speed.py --samples

Leave PyTorch out of the environment: onnxruntime's tools import it, which adds 180 MiB to every side.
"""

import argparse
import importlib.util
from pathlib import Path

import growth
import hazards
import onnx
import synthetic
import zoo
from measuring import FORMATS, Cost, measure, print_row

PERCENTILE, PER_CHANNEL = {"calibrate_method": "Percentile"}, {"per_channel": True}
JOBS = {
    "deep": (lambda: synthetic.residual(1800, 4, 8, 8), {}),
    "heavy": (lambda: synthetic.feed_forward(12, 768, 8), PER_CHANNEL),
    "percentile": (lambda: synthetic.residual(36, 32, 56, 64), PERCENTILE),
    "percentile-memory": (lambda: synthetic.residual(36, 32, 56, 256), PERCENTILE),
    "large-activations": (lambda: synthetic.residual(36, 32, 256, 8), {}),
}
REAL = ("resnet50", "minilm", "distilbert")


def table(jobs, runs):
    sides = ["upstream", "ours", "floor", *(["nncf"] if importlib.util.find_spec("nncf") else [])]
    print_row("Job", *sides, "Upstream over ours", "Same bytes", is_header=True)
    for name, (build, options) in jobs.items():
        found = measure(*build(), options, sides, runs)
        cells = [
            f"{cost.seconds:.1f} s, {cost.mebibytes:.0f} MiB" if isinstance(cost, Cost) else cost
            for cost in found.values()
        ]
        theirs, ours, ratios, same = found["upstream"], found["ours"], "", ""
        if isinstance(theirs, Cost) and isinstance(ours, Cost):
            ratios = f"{theirs.seconds / ours.seconds:.1f}x time, {theirs.mebibytes / ours.mebibytes:.1f}x memory"
            same = "yes" if theirs.digest == ours.digest else "no"
        print_row(name, *cells, ratios, same)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join([*JOBS, *REAL]))
    parser.add_argument("--zoo", type=Path, help="the folder that zoo.py filled, for the real models")
    parser.add_argument("--runs", type=int, default=3, help="how many runs each median is of")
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
    return table({name: jobs[name] for name in arguments.jobs or jobs}, arguments.runs)


if __name__ == "__main__":
    main()
