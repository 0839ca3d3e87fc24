"""Every fix, in the order in which its steps and patches run. Within one seam, earlier wraps later."""

from __future__ import annotations

from pathlib import Path

from ortquant_fixes.fixes.calibration import (
    bad_samples,
    calibration_graph,
    calibration_table,
    custom_operators,
    histogram_bins,
    histogram_samples,
    memory_pattern,
    minmax_fold,
)
from ortquant_fixes.fixes.files import (
    callers_objects,
    grown_files,
    input_folder,
    preprocess_outputs,
    release_check,
    whole_outputs,
)
from ortquant_fixes.fixes.hosts import shape_view
from ortquant_fixes.fixes.preprocessing import (
    foldable_if,
    folded_pad,
    local_functions,
    lost_sign,
    model_inputs,
    preprocess_stages,
    repeated_node_names,
    shadowed_names,
    unsorted_nodes,
    verification,
)
from ortquant_fixes.fixes.quantizer.biases import bias_copies, bias_saturation, empty_bias, session_bias, vanishing_bias
from ortquant_fixes.fixes.quantizer.checks import (
    float_weights,
    last_check,
    misspelt_options,
    nothing_quantized,
    ruined_results,
    slow_convolutions,
    unsupported_types,
)
from ortquant_fixes.fixes.quantizer.form import (
    ir_version,
    missing_kernels,
    name_clashes,
    old_opsets,
    opset_imports,
    passed_inputs,
    untyped_tensors,
)
from ortquant_fixes.fixes.quantizer.operators import (
    channel_weight_type,
    conv_integer,
    empty_tensors,
    exact_operands,
    gemm_bias_shape,
    gemm_factors,
    gemm_to_matmul,
    listed_gemms,
    lstm_weight_type,
    one_class_softmax,
    short_windows,
    skipped_softmax,
    softmax_axis,
    sure_softmax,
    unsupported_nodes,
)
from ortquant_fixes.fixes.quantizer.optimizer import (
    captured_pairs,
    clipped_inputs,
    default_session,
    float8_fusions,
    propagated_pairs,
    subgraph_scales,
    unfusable_scales,
    unread_pairs,
)
from ortquant_fixes.fixes.quantizer.precision import (
    large_angles,
    log_spectra,
    positions_and_lengths,
    slow_states,
    unvaried_settings,
)
from ortquant_fixes.fixes.quantizer.ranges import (
    borrowed_scales,
    clamped_outputs,
    converted_outputs,
    dropped_clamps,
    masked_scores,
    pad_values,
    small_probabilities,
    unequal_concat,
    unscalable_ranges,
    zero_inputs,
)
from ortquant_fixes.fixes.quantizer.small_floats import (
    contrib_operators,
    float8_clamps,
    float8_constants,
    float8_ranges,
    float16_operators,
    float16_ranges,
    range_types,
    restricted_scales,
)
from ortquant_fixes.fixes.quantizer.subgraphs import (
    dropped_tensors,
    skipped_subgraphs,
    static_branches,
    subgraph_domains,
    subgraph_order,
    subgraph_weights,
)
from ortquant_fixes.fixes.quantizer.weights import (
    block_weights,
    channel_axes,
    constant_weights,
    sparse_weights,
    tied_weights,
    wiped_channels,
)
from ortquant_fixes.fixes.shapes import (
    constant_attributes,
    control_flow_shapes,
    declared_outputs,
    false_shapes,
    false_values,
    shape_fallback,
)
from ortquant_fixes.fixes.speed import (
    channel_vectors,
    direct_minmax,
    entropy_one_pass,
    entropy_search,
    graph_indexes,
    percentile_tail,
    preprocess_weights,
    quantize_weights,
    repeated_layers,
    run_order,
    shape_lookups,
    single_numbers,
    subgraph_ranges,
)
from ortquant_fixes.fixes.tools import catalogue as tools
from ortquant_fixes.patching.fingerprints import Fingerprints
from ortquant_fixes.patching.installer import Installer
from ortquant_fixes.runtime import release

CATALOGUE = (
    # Shapes
    constant_attributes.CONSTANT_ATTRIBUTES,
    shape_fallback.SHAPE_FALLBACK,
    false_shapes.FALSE_SHAPES,
    false_values.FALSE_VALUES,
    control_flow_shapes.CONTROL_FLOW_SHAPES,
    declared_outputs.DECLARED_OUTPUTS,
    # Files
    release_check.RELEASE_CHECK,
    preprocess_stages.PREPROCESS_STAGES,
    preprocess_outputs.PREPROCESS_OUTPUTS,
    input_folder.INPUT_FOLDER,
    callers_objects.CALLERS_OBJECTS,
    whole_outputs.WHOLE_OUTPUTS,
    # Rewrites. The user's names are checked before any changes, and types come before the opset, as float16 needs a
    # later one.
    unsupported_types.UNSUPPORTED_TYPES,
    misspelt_options.MISSPELT_OPTIONS,
    opset_imports.OPSET_IMPORTS,
    repeated_node_names.REPEATED_NODE_NAMES,
    unsorted_nodes.UNSORTED_NODES,
    sparse_weights.SPARSE_WEIGHTS,
    empty_bias.EMPTY_BIAS,
    local_functions.LOCAL_FUNCTIONS,
    foldable_if.FOLDABLE_IF,
    lost_sign.LOST_SIGN,
    folded_pad.FOLDED_PAD,
    model_inputs.MODEL_INPUTS,
    shadowed_names.SHADOWED_NAMES,
    verification.VERIFICATION,
    grown_files.GROWN_FILES,
    skipped_subgraphs.SKIPPED_SUBGRAPHS,
    constant_weights.CONSTANT_WEIGHTS,
    untyped_tensors.UNTYPED_TENSORS,
    old_opsets.OLD_OPSETS,
    gemm_to_matmul.GEMM_TO_MATMUL,
    listed_gemms.LISTED_GEMMS,
    # The plan: first which nodes are quantized, then their operands, then the copies that these need.
    static_branches.STATIC_BRANCHES,
    captured_pairs.CAPTURED_PAIRS,
    default_session.DEFAULT_SESSION,
    last_check.LAST_CHECK,
    range_types.RANGE_TYPES,
    nothing_quantized.NOTHING_QUANTIZED,
    float_weights.FLOAT_WEIGHTS,
    contrib_operators.CONTRIB_OPERATORS,
    unsupported_nodes.UNSUPPORTED_NODES,
    subgraph_weights.SUBGRAPH_WEIGHTS,
    positions_and_lengths.POSITIONS_AND_LENGTHS,
    large_angles.LARGE_ANGLES,
    log_spectra.LOG_SPECTRA,
    unvaried_settings.UNVARIED_SETTINGS,
    slow_states.SLOW_STATES,
    wiped_channels.WIPED_CHANNELS,
    one_class_softmax.ONE_CLASS_SOFTMAX,
    sure_softmax.SURE_SOFTMAX,
    short_windows.SHORT_WINDOWS,
    unscalable_ranges.UNSCALABLE_RANGES,
    masked_scores.MASKED_SCORES,
    small_probabilities.SMALL_PROBABILITIES,
    zero_inputs.ZERO_INPUTS,
    unequal_concat.UNEQUAL_CONCAT,
    float16_operators.FLOAT16_OPERATORS,
    float16_ranges.FLOAT16_RANGES,
    restricted_scales.RESTRICTED_SCALES,
    float8_ranges.FLOAT8_RANGES,
    float8_constants.FLOAT8_CONSTANTS,
    float8_clamps.FLOAT8_CLAMPS,
    gemm_factors.GEMM_FACTORS,
    gemm_bias_shape.GEMM_BIAS_SHAPE,
    channel_axes.CHANNEL_AXES,
    empty_tensors.EMPTY_TENSORS,
    exact_operands.EXACT_OPERANDS,
    tied_weights.TIED_WEIGHTS,
    bias_copies.BIAS_COPIES,
    block_weights.BLOCK_WEIGHTS,
    conv_integer.CONV_INTEGER,
    channel_weight_type.CHANNEL_WEIGHT_TYPE,
    lstm_weight_type.LSTM_WEIGHT_TYPE,
    dropped_clamps.DROPPED_CLAMPS,
    clamped_outputs.CLAMPED_OUTPUTS,
    pad_values.PAD_VALUES,
    softmax_axis.SOFTMAX_AXIS,
    skipped_softmax.SKIPPED_SOFTMAX,
    subgraph_domains.SUBGRAPH_DOMAINS,
    subgraph_order.SUBGRAPH_ORDER,
    dropped_tensors.DROPPED_TENSORS,
    borrowed_scales.BORROWED_SCALES,
    converted_outputs.CONVERTED_OUTPUTS,
    subgraph_scales.SUBGRAPH_SCALES,
    propagated_pairs.PROPAGATED_PAIRS,
    clipped_inputs.CLIPPED_INPUTS,
    float8_fusions.FLOAT8_FUSIONS,
    session_bias.SESSION_BIAS,
    unfusable_scales.UNFUSABLE_SCALES,
    unread_pairs.UNREAD_PAIRS,
    missing_kernels.MISSING_KERNELS,
    ir_version.IR_VERSION,
    slow_convolutions.SLOW_CONVOLUTIONS,
    # Around `quantize_model`: what follows the marks may rely on names being unique.
    passed_inputs.PASSED_INPUTS,
    name_clashes.NAME_CLASHES,
    bias_saturation.BIAS_SATURATION,
    vanishing_bias.VANISHING_BIAS,
    # Calibration
    bad_samples.BAD_SAMPLES,
    minmax_fold.MINMAX_FOLD,
    calibration_graph.CALIBRATION_GRAPH,
    custom_operators.CUSTOM_OPERATORS,
    memory_pattern.MEMORY_PATTERN,
    histogram_samples.HISTOGRAM_SAMPLES,
    histogram_bins.HISTOGRAM_BINS,
    calibration_table.CALIBRATION_TABLE,
    # The last of the checks, as it may put another result in place of the one that they have seen.
    ruined_results.RUINED_RESULTS,
    # Speed
    shape_lookups.SHAPE_LOOKUPS,
    repeated_layers.REPEATED_LAYERS,
    preprocess_weights.PREPROCESS_WEIGHTS,
    quantize_weights.QUANTIZE_WEIGHTS,
    graph_indexes.GRAPH_INDEXES,
    subgraph_ranges.SUBGRAPH_RANGES,
    channel_vectors.CHANNEL_VECTORS,
    single_numbers.SINGLE_NUMBERS,
    direct_minmax.DIRECT_MINMAX,
    run_order.RUN_ORDER,
    percentile_tail.PERCENTILE_TAIL,
    entropy_one_pass.ENTROPY_ONE_PASS,
    entropy_search.ENTROPY_SEARCH,
    # The other tools
    *tools.FIXES,
)

FINGERPRINTS = Fingerprints(Path(__file__).with_name("fingerprints.json"))
# onnxruntime.transformers imports the shape inference a second time, under its bare name.
_ALIASES = {shape_view.MODULE: "symbolic_shape_infer", **tools.ALIASES}
INSTALLER = Installer(CATALOGUE, release.version, FINGERPRINTS, _ALIASES)
