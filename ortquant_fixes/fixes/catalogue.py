"""The list of all fixes, in the order in which they run. Where several patch one function, earlier wraps later."""

from __future__ import annotations

from pathlib import Path

from ortquant_fixes.fixes import model_files
from ortquant_fixes.fixes.calibration import bad_samples, calibrators, histograms, minmax
from ortquant_fixes.fixes.hosts import shape_view
from ortquant_fixes.fixes.preprocessing import local_functions, optimizer_faults, preprocess_stages, validity
from ortquant_fixes.fixes.quantizer import (
    biases,
    clamps,
    default_session,
    diagnostics,
    exact_values,
    float8,
    float16,
    form,
    gemm,
    int32_biases,
    integer_kernels,
    name_clashes,
    optimized_sessions,
    ranges,
    signals,
    softmax,
    states_and_settings,
    static_branches,
    stored_weights,
    subgraphs,
    weight_formats,
    wiped_channels,
)
from ortquant_fixes.fixes.quantizer.repair import ruined_results
from ortquant_fixes.fixes.shapes import control_flow_shapes, declarations, false_shapes, false_values, shape_fallback
from ortquant_fixes.fixes.speed import (
    channel_vectors,
    direct_minmax,
    entropy,
    graph_indexes,
    percentile_tail,
    shape_lookups,
    single_numbers,
    subgraph_ranges,
    weights_on_disk,
)
from ortquant_fixes.fixes.tools import tool_catalogue as tools
from ortquant_fixes.patching.fingerprints import Fingerprints
from ortquant_fixes.patching.installer import Installer
from ortquant_fixes.runtime import release

CATALOGUE = (
    # Shapes
    declarations.CONSTANT_ATTRIBUTES,
    shape_fallback.SHAPE_FALLBACK,
    false_shapes.FALSE_SHAPES,
    false_values.FALSE_VALUES,
    control_flow_shapes.CONTROL_FLOW_SHAPES,
    declarations.DECLARED_OUTPUTS,
    # Files
    model_files.RELEASE_CHECK,
    preprocess_stages.PREPROCESS_STAGES,
    model_files.PREPROCESS_OUTPUTS,
    model_files.INPUT_FOLDER,
    model_files.CALLERS_OBJECTS,
    model_files.WHOLE_OUTPUTS,
    # Rewrites of the float model. The user's options are checked before any name changes. Types are added before the
    # opset is upgraded, because float16 needs a later opset.
    diagnostics.UNSUPPORTED_TYPES,
    diagnostics.MISSPELT_OPTIONS,
    form.OPSET_IMPORTS,
    validity.REPEATED_NODE_NAMES,
    validity.UNSORTED_NODES,
    stored_weights.SPARSE_WEIGHTS,
    biases.EMPTY_BIAS,
    local_functions.LOCAL_FUNCTIONS,
    optimizer_faults.FOLDABLE_IF,
    optimizer_faults.LOST_SIGN,
    optimizer_faults.FOLDED_PAD,
    validity.MODEL_INPUTS,
    optimizer_faults.SHADOWED_NAMES,
    validity.VERIFICATION,
    model_files.GROWN_FILES,
    subgraphs.SKIPPED_SUBGRAPHS,
    stored_weights.CONSTANT_WEIGHTS,
    form.UNTYPED_TENSORS,
    form.OLD_OPSETS,
    gemm.GEMM_TO_MATMUL,
    gemm.LISTED_GEMMS,
    # The quantizer's plan: first which nodes are quantized, then how their inputs are, then the copies that those need.
    static_branches.STATIC_BRANCHES,
    optimized_sessions.CAPTURED_PAIRS,
    default_session.DEFAULT_SESSION,
    diagnostics.LAST_CHECK,
    float16.RANGE_TYPES,
    diagnostics.NOTHING_QUANTIZED,
    diagnostics.FLOAT_WEIGHTS,
    float8.CONTRIB_OPERATORS,
    integer_kernels.UNSUPPORTED_NODES,
    subgraphs.SUBGRAPH_WEIGHTS,
    exact_values.POSITIONS_AND_LENGTHS,
    signals.LARGE_ANGLES,
    signals.LOG_SPECTRA,
    states_and_settings.UNVARIED_SETTINGS,
    states_and_settings.SLOW_STATES,
    wiped_channels.WIPED_CHANNELS,
    softmax.ONE_CLASS_SOFTMAX,
    softmax.SURE_SOFTMAX,
    integer_kernels.SHORT_WINDOWS,
    ranges.UNSCALABLE_RANGES,
    softmax.MASKED_SCORES,
    softmax.SMALL_PROBABILITIES,
    states_and_settings.ZERO_INPUTS,
    ranges.UNEQUAL_CONCAT,
    float16.FLOAT16_OPERATORS,
    float16.FLOAT16_RANGES,
    float16.RESTRICTED_SCALES,
    float8.FLOAT8_RANGES,
    float8.FLOAT8_CONSTANTS,
    float8.FLOAT8_CLAMPS,
    gemm.GEMM_FACTORS,
    gemm.GEMM_BIAS_SHAPE,
    weight_formats.CHANNEL_AXES,
    integer_kernels.EMPTY_TENSORS,
    exact_values.EXACT_OPERANDS,
    stored_weights.TIED_WEIGHTS,
    biases.BIAS_COPIES,
    weight_formats.BLOCK_WEIGHTS,
    weight_formats.CONV_INTEGER,
    weight_formats.CHANNEL_WEIGHT_TYPE,
    weight_formats.LSTM_WEIGHT_TYPE,
    clamps.DROPPED_CLAMPS,
    clamps.CLAMPED_OUTPUTS,
    clamps.PAD_VALUES,
    softmax.SOFTMAX_AXIS,
    softmax.SKIPPED_SOFTMAX,
    subgraphs.SUBGRAPH_DOMAINS,
    subgraphs.SUBGRAPH_ORDER,
    subgraphs.DROPPED_TENSORS,
    ranges.BORROWED_SCALES,
    ranges.CONVERTED_OUTPUTS,
    subgraphs.SUBGRAPH_SCALES,
    optimized_sessions.PROPAGATED_PAIRS,
    optimized_sessions.CLIPPED_INPUTS,
    float8.FLOAT8_FUSIONS,
    biases.SESSION_BIAS,
    optimized_sessions.UNFUSABLE_SCALES,
    optimized_sessions.UNREAD_PAIRS,
    form.MISSING_KERNELS,
    form.IR_VERSION,
    diagnostics.SLOW_CONVOLUTIONS,
    # Patches around `quantize_model`. Those after `name-clashes` may rely on names being unique.
    form.PASSED_INPUTS,
    name_clashes.NAME_CLASHES,
    int32_biases.BIAS_SATURATION,
    int32_biases.VANISHING_BIAS,
    # Calibration
    bad_samples.BAD_SAMPLES,
    minmax.MINMAX_FOLD,
    minmax.CALIBRATION_GRAPH,
    calibrators.CUSTOM_OPERATORS,
    calibrators.MEMORY_PATTERN,
    histograms.HISTOGRAM_SAMPLES,
    histograms.HISTOGRAM_BINS,
    calibrators.CALIBRATION_TABLE,
    # This is the last check, because it may replace the result that the others have seen.
    ruined_results.RUINED_RESULTS,
    # Speed
    shape_lookups.SHAPE_LOOKUPS,
    shape_lookups.REPEATED_LAYERS,
    weights_on_disk.PREPROCESS_WEIGHTS,
    weights_on_disk.QUANTIZE_WEIGHTS,
    graph_indexes.GRAPH_INDEXES,
    subgraph_ranges.SUBGRAPH_RANGES,
    channel_vectors.CHANNEL_VECTORS,
    single_numbers.SINGLE_NUMBERS,
    direct_minmax.DIRECT_MINMAX,
    direct_minmax.RUN_ORDER,
    percentile_tail.PERCENTILE_TAIL,
    entropy.ENTROPY_ONE_PASS,
    entropy.ENTROPY_SEARCH,
    # The other tools
    *tools.FIXES,
)

FINGERPRINTS = Fingerprints(Path(__file__).with_name("fingerprints.json"))
# onnxruntime.transformers imports the shape inference a second time, under its bare name.
_ALIASES = {shape_view.MODULE: "symbolic_shape_infer", **tools.ALIASES}
INSTALLER = Installer(CATALOGUE, release.version, FINGERPRINTS, _ALIASES)
