"""The fixes of the other tools, in the order in which they run."""

from __future__ import annotations

from ortquant_fixes.fixes.tools import (
    config,
    debugger,
    fp16_conversion,
    fp16_operators,
    fp16_types,
    nbits_checks,
    nbits_models,
    nbits_weights,
    qnn,
    rtn,
    tool_seams,
)

# The modules of onnxruntime.transformers import each other under their bare names.
ALIASES = {tool_seams.FLOAT16: "float16"}
FIXES = (
    # Weight-only quantizers. Each fix wraps those after it, so these checks see the user's model and the result.
    nbits_checks.NBITS_MISSPELT_NAMES,
    nbits_checks.NBITS_BITS,
    nbits_checks.NBITS_LEFT_FLOAT,
    nbits_checks.NBITS_BLOCK_SIZE,
    # These rewrite the model.
    nbits_models.NBITS_IR_VERSION,
    nbits_weights.NBITS_HIDDEN_WEIGHTS,
    nbits_models.NBITS_OPSET,
    nbits_weights.NBITS_UNFIT_TENSORS,
    nbits_weights.NBITS_NAME_CLASHES,
    nbits_weights.NBITS_SHARED_WEIGHTS,
    nbits_models.NBITS_SUBGRAPH_DOMAINS,
    rtn.NBITS_ODD_WIDTHS,
    rtn.RTN_ONE_SIGN,
    rtn.RTN_GRAPHS,
    rtn.RTN_WHOLE_OUTPUTS,
    # Last, as it may save the repaired model for upstream to load.
    nbits_models.NBITS_MODEL_FILES,
    # QNN
    qnn.QNN_CALLERS_MODEL,
    qnn.QNN_METADATA,
    qnn.QNN_LAYER_NORM,
    qnn.QNN_NEAR_MISSES,
    qnn.QNN_CHANNEL_LAST,
    # Configurations
    config.CONFIG_EXCLUSIONS,
    config.CONFIG_INNER_OPERATORS,
    config.CONFIG_MISSPELT_ARGUMENTS,
    config.OVERRIDE_NUMBERS,
    config.MISSPELT_OVERRIDES,
    config.RUNNER_SAMPLES,
    config.RUNNER_AXES,
    config.RUNNER_OVERRIDES,
    # The debugger
    debugger.DEBUGGER_WEIGHTS,
    debugger.DEBUGGER_PAIRS,
    debugger.DEBUGGER_READERS,
    debugger.DEBUGGER_WITHOUT_FLOATS,
    debugger.DEBUGGER_RATIOS,
    # The float16 converter. The other repairs need a sorted graph, and the types are checked last.
    fp16_conversion.FP16_ORDER,
    fp16_operators.FP16_CONSTANTS,
    fp16_operators.FP16_OPERATORS,
    fp16_conversion.FP16_NAMES,
    fp16_types.FP16_INTERFACE,
    fp16_types.FP16_TYPES,
)
