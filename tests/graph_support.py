"""Small models and statistics that several tests of the graph code and the passes share."""

import numpy as np
from onnx import helper, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.passes.equalization.statistics import Statistics


def branching():
    """One branch has a constant that it uses, and the other gives a constant as its output."""
    return probing.model(
        """g (float[2] x, bool c) => (float[2] y) { y = If(c) <
        then_branch = a () => (float[2] u) <float[2] k = {3, 4}, float[2] n> { n = Add(k, w)  u = Mul(x, n) },
        else_branch = b () => (float[2] v) <float[2] k = {5, 6}> { v = Neg(k) }> }""",
        w=(2,),
    )


def sparse(values, indices, dims):
    return helper.make_sparse_tensor(
        numpy_helper.from_array(values, "s"), numpy_helper.from_array(np.int64(indices)), dims
    )


def collected(samples):
    statistics = Statistics()
    for rows in samples:
        statistics.add(np.array(rows, np.float32))
    return statistics
