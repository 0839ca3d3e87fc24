"""`extra_options={"CalibNumBins": n}` sets the number of histogram bins.

Entropy calibration searches for the best window of at least 128 bins. `quantize_static` gives its histogram just 128
and has no option for more, so the only window is the whole range, and the result is that of MinMax.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import JOB, RUNNING_JOB
from ortquant_fixes.fixes.hosts.search_hooks import NUM_BINS_OPTION
from ortquant_fixes.patching.fix import Fix, Patch


def _pass_on_bins(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    job = RUNNING_JOB.get()
    if job and NUM_BINS_OPTION in job.request.extra:
        kwargs["extra_options"] = {**kwargs.get("extra_options", {}), "num_bins": job.request.extra[NUM_BINS_OPTION]}
    return proceed(*args, **kwargs)


def _probe() -> bool:
    source = probing.model("g (float[N, 4] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    feeds = [{"x": np.random.default_rng(0).standard_t(2, (500, 4)).astype(np.float32)}]
    method = seams.upstream().CalibrationMethod.Entropy
    few, many = (
        probing.static(source, feeds, calibrate_method=method, extra_options={NUM_BINS_OPTION: bins})
        for bins in (128, 256)
    )
    return few == many


HISTOGRAM_BINS = Fix(
    name="histogram-bins",
    fault="`quantize_static` cannot give Entropy calibration enough bins to search anything.",
    probe=_probe,
    cure=(JOB, Patch(seams.CREATE_CALIBRATOR, _pass_on_bins)),
    options=(NUM_BINS_OPTION,),
)
