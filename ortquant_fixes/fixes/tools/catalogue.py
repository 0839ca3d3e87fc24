"""The fixes of the other tools, in their order of work."""

from __future__ import annotations

from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.config import (
    config_exclusions,
    config_inner_operators,
    config_misspelt_arguments,
    misspelt_overrides,
    override_numbers,
    runner_axes,
    runner_overrides,
    runner_samples,
)
from ortquant_fixes.fixes.tools.debugger import (
    debugger_pairs,
    debugger_ratios,
    debugger_readers,
    debugger_weights,
    debugger_without_floats,
)
from ortquant_fixes.fixes.tools.fp16 import (
    fp16_constants,
    fp16_interface,
    fp16_names,
    fp16_operators,
    fp16_order,
    fp16_types,
)
from ortquant_fixes.fixes.tools.nbits import (
    nbits_bits,
    nbits_block_size,
    nbits_hidden_weights,
    nbits_ir_version,
    nbits_left_float,
    nbits_misspelt_names,
    nbits_model_files,
    nbits_name_clashes,
    nbits_odd_widths,
    nbits_opset,
    nbits_shared_weights,
    nbits_subgraph_domains,
    nbits_unfit_tensors,
    rtn_graphs,
    rtn_one_sign,
    rtn_whole_outputs,
)
from ortquant_fixes.fixes.tools.qnn import (
    qnn_callers_model,
    qnn_channel_last,
    qnn_layer_norm,
    qnn_metadata,
    qnn_near_misses,
)

# The modules of onnxruntime.transformers import each other under their bare names.
ALIASES = {seams.FLOAT16: "float16"}
FIXES = (
    # Weight-only quantizers. Each runs around those below it, so the checks see the user's model and the final result.
    nbits_misspelt_names.FIX,
    nbits_bits.FIX,
    nbits_left_float.FIX,
    nbits_block_size.FIX,
    # The repairs of the model.
    nbits_ir_version.FIX,
    nbits_hidden_weights.FIX,
    nbits_opset.FIX,
    nbits_unfit_tensors.FIX,
    nbits_name_clashes.FIX,
    nbits_shared_weights.FIX,
    nbits_subgraph_domains.FIX,
    nbits_odd_widths.FIX,
    rtn_one_sign.FIX,
    rtn_graphs.FIX,
    rtn_whole_outputs.FIX,
    # Last, as it may save the repaired model for upstream to load.
    nbits_model_files.FIX,
    # QNN
    qnn_callers_model.FIX,
    qnn_metadata.FIX,
    qnn_layer_norm.FIX,
    qnn_near_misses.FIX,
    qnn_channel_last.FIX,
    # Configurations
    config_exclusions.FIX,
    config_inner_operators.FIX,
    config_misspelt_arguments.FIX,
    override_numbers.FIX,
    misspelt_overrides.FIX,
    runner_samples.FIX,
    runner_axes.FIX,
    runner_overrides.FIX,
    # The debugger
    debugger_weights.FIX,
    debugger_pairs.FIX,
    debugger_readers.FIX,
    debugger_without_floats.FIX,
    debugger_ratios.FIX,
    # The float16 converter. The other repairs need a sorted graph, and the types are checked last.
    fp16_order.FIX,
    fp16_constants.FIX,
    fp16_operators.FIX,
    fp16_names.FIX,
    fp16_interface.FIX,
    fp16_types.FIX,
)
