"""Measure how many small deliberate faults the tests catch, on a seeded sample of mutmut's mutants.

    python tests/mutation_sample.py FOLDER --count 150 --seed 1

The first run copies the project into FOLDER, and records there which tests reach each line. Later runs reuse both.
`mutmut run` itself would rewrite every function of the package into a trampoline, which hides from our code the frames
and function objects that it inspects. So mutmut only makes the mutants, and each is tested as a plain edit of its file.
Needs mutmut 3.10, pytest-cov and a system with fork.
"""

import argparse
import ast
import difflib
import importlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

os.environ.update(ORT_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

import coverage
import pytest
from hypothesis import Phase, settings
from mutmut.mutation.file_mutation import create_mutations

PACKAGE = "ortquant_fixes"
# Imported once, before the forks. The package itself must be imported anew for each mutant.
SLOW_IMPORTS = ("hypothesis.strategies", "onnx.reference", "onnxruntime.quantization", "sympy")
HANG_SECONDS = 15  # Of CPU time, beyond three times what the test needs without the mutant.


class Durations:
    """A pytest plugin that notes the CPU time of each test. A test that fails without any mutant is left out."""

    def __init__(self):
        self.seconds = {}

    def pytest_runtest_logstart(self):
        self.start, self.failed = cpu_seconds(), False

    def pytest_runtest_logreport(self, report):
        self.failed |= report.failed

    def pytest_runtest_logfinish(self, nodeid):
        if not self.failed:
            self.seconds[nodeid] = cpu_seconds() - self.start


def cpu_seconds():
    children = os.times()
    return time.process_time() + children.children_user + children.children_system


def record_coverage():
    durations = Durations()
    pytest.main(["-q", "--tb=line", f"--cov={PACKAGE}", "--cov-branch", "--cov-context=test"], [durations])
    Path("durations.json").write_text(json.dumps(durations.seconds), "utf-8")


def all_mutants():
    """Those that mutmut would try: it leaves out decorated functions, and code outside of functions."""
    for path in sorted(Path(PACKAGE).rglob("*.py")):
        module, mutations, *_ = create_mutations(str(path), path.read_text("utf-8"))
        for mutation in mutations:
            if type(mutation.contained_by_top_level_function).__name__ == "FunctionDef":
                yield path, module, mutation


def innermost(tree, kind, line):
    nodes = (node for node in ast.walk(tree) if isinstance(node, kind) and node.lineno <= line <= node.end_lineno)
    return max(nodes, key=lambda node: node.lineno)


def tests_that_reach(path, line, data, durations):
    """The tests that run this line, with the likeliest to fail first.

    Those are quick tests of this part of the package. Further cases of one test function come later, and so do tests
    that take the same way through the mutated function as earlier ones.
    """
    lines_run = defaultdict(set)
    tree = ast.parse(path.read_text("utf-8"))
    function, statement = innermost(tree, ast.FunctionDef, line), innermost(tree, ast.stmt, line)
    for number, contexts in data.contexts_by_lineno(str(path.resolve())).items():
        if function.lineno <= number <= function.end_lineno:
            for context in contexts:
                lines_run[context.rpartition("|")[0]].add(number)
    # A default argument is on a line that runs at import, and matters to each test that runs the function.
    wanted = range(statement.lineno, (function.end_lineno if statement is function else line) + 1)
    reaching = [test for test in durations if not lines_run[test].isdisjoint(wanted)]
    # Coverage credits no test with a line that runs at import, in a subprocess or in a profiler's hook.
    reaching = reaching or list(durations)
    seen, cost = Counter(), {}
    for test in sorted(reaching, key=durations.get):
        name, way = test.partition("[")[0], frozenset(lines_run[test])
        seen.update([name, way])
        is_about_it = path.stem in test.replace("-", "_") or f"/{path.parent.name}/" in test
        cost[test] = (durations[test] + 0.01) * (seen[name] * seen[way]) ** 0.5 * (1 if is_about_it else 10)
    return sorted(cost, key=cost.get)


class InOrder:
    """A pytest plugin that runs the given tests, and ends the process at the first failure or at a hang."""

    def __init__(self, tests, durations):
        self.tests, self.durations = tests, durations
        self.note = Path("last-test.txt").resolve()

    def pytest_sessionstart(self):
        # Any failing example will do, so Hypothesis need not look for the smallest.
        settings.register_profile("mutants", settings.default, phases=[Phase.explicit, Phase.generate])
        settings.load_profile("mutants")

    def pytest_collection_modifyitems(self, items):
        by_name = {item.nodeid: item for item in items}
        items[:] = [by_name[test] for test in self.tests if test in by_name]

    def pytest_runtest_logstart(self, nodeid):
        self.note.write_text(nodeid, "utf-8")
        signal.setitimer(signal.ITIMER_PROF, 3 * self.durations[nodeid] + HANG_SECONDS)

    def pytest_exception_interact(self):
        os._exit(1)


def last_test():
    return Path("last-test.txt").read_text("utf-8")


def passes(tests, durations):
    Path("last-test.txt").write_text("the import of the tests", "utf-8")
    if not (child := os.fork()):
        try:
            os.dup2(sink := os.open(os.devnull, os.O_WRONLY), 1)
            os.dup2(sink, 2)
            signal.setitimer(signal.ITIMER_PROF, 2 * HANG_SECONDS)
            files = dict.fromkeys(test.partition("::")[0] for test in tests)
            options = ["-q", "--tb=no", f"--basetemp={Path('scratch').resolve()}"]
            os._exit(pytest.main([*options, *files], [InOrder(tests, durations)]))
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def judge(tests, durations, seconds):
    """Only a failure or a hang counts as caught. Tests that do not fit into `seconds` are not run."""
    affordable = []
    for test in tests:
        if durations[test] <= seconds or not affordable:
            affordable.append(test)
            seconds -= durations[test]
    # Most mutants fail one of the first tests, and those need few test files to be loaded.
    if not all(passes(batch, durations) for batch in (affordable[:12], affordable[12:]) if batch):
        return "caught"
    return "survived" if len(affordable) == len(tests) else "survived the time limit"


def try_mutant(path, mutated, tests, durations, seconds):
    original = path.read_bytes()
    compiled = Path(importlib.util.cache_from_source(path))  # Python would not notice two edits within a second.
    try:
        path.write_text(mutated, "utf-8")
        compiled.unlink(missing_ok=True)
        return judge(tests, durations, seconds)
    finally:
        path.write_bytes(original)
        compiled.unlink(missing_ok=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the copy of the project is kept")
    parser.add_argument("--count", type=int, default=150)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=20, help="CPU time for the tests of one mutant")
    parser.add_argument("--record", action="store_true", help="only record the coverage")
    arguments = parser.parse_args()
    if not arguments.folder.exists():
        shutil.copytree(Path(__file__).parents[1], arguments.folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        with open(arguments.folder / "setup.cfg", "a", encoding="utf-8") as file:
            file.write(f"\n[mutmut]\nsource_paths = {PACKAGE}\n")
    os.chdir(arguments.folder)
    sys.path[0] = os.getcwd()
    if arguments.record:
        return record_coverage()
    if not Path("durations.json").exists():
        subprocess.run([sys.executable, "tests/mutation_sample.py", ".", "--record"], check=True)
    mutants = list(all_mutants())
    sample = random.Random(arguments.seed).sample(mutants, arguments.count)
    durations = json.loads(Path("durations.json").read_text("utf-8"))
    data = coverage.CoverageData()
    data.read()
    for name in SLOW_IMPORTS:
        importlib.import_module(name)

    outcomes, catchers = defaultdict(Counter), set()
    for path, module, mutation in sample:
        mutated = module.deep_replace(mutation.original_node, mutation.mutated_node).code
        difference = difflib.unified_diff(module.code.splitlines(), mutated.splitlines(), n=0, lineterm="")
        _, _, position, *edit = difference
        line = int(position.split()[1].lstrip("-").partition(",")[0])
        outcome = try_mutant(path, mutated, tests_that_reach(path, line, data, durations), durations, arguments.seconds)
        outcomes["all"][outcome] += 1
        outcomes[path.parent.as_posix()][outcome] += 1
        print(f"{outcome}: {path.as_posix()}:{line}", *edit, sep="\n    ", flush=True)
        if outcome == "caught":
            catchers.add(last_test())
            print(f"    by {last_test()}")
    print(f"{arguments.count} of {len(mutants)} mutants, seed {arguments.seed}")
    for part, counts in sorted(outcomes.items()):
        print(f"{part}: {counts['caught'] / counts.total():.0%} caught, {dict(counts)}")
    if not passes(sorted(catchers & durations.keys()), durations):
        sys.exit(f"These figures are too high: {last_test()} also fails without a mutant.")


if __name__ == "__main__":
    main()
