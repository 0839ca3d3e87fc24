"""Read the CPU time and the memory of a process with its children, such as the worker that runs the checks."""

import os
import time
from pathlib import Path


def descendants(process):
    found = []
    for path in Path(f"/proc/{process}/task").glob("*/children"):
        for child in path.read_text().split():
            found += [child, *descendants(child)]
    return found


def clocks():
    """Return the CPU time of this process with its children, living or ended, and the wall time."""
    stats = [Path(f"/proc/{child}/stat").read_text().rpartition(")")[2].split() for child in descendants(os.getpid())]
    living = sum(int(ticks) for stat in stats for ticks in stat[11:15]) / os.sysconf("SC_CLK_TCK")
    return time.process_time() + sum(os.times()[2:4]) + living, time.perf_counter()


def mebibytes(process, field):
    return int(Path(f"/proc/{process}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024
