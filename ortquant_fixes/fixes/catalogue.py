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
    constant_attributes.FIX,
    shape_fallback.FIX,
    false_shapes.FIX,
    false_values.FIX,
    control_flow_shapes.FIX,
    declared_outputs.FIX,
    # Files
    release_check.FIX,
    preprocess_stages.FIX,
    preprocess_outputs.FIX,
    input_folder.FIX,
    callers_objects.FIX,
    whole_outputs.FIX,
    # Rewrites. The user's names are checked before any changes, and types come before the opset, as float16 needs a
    # later one.
    unsupported_types.FIX,
    misspelt_options.FIX,
    opset_imports.FIX,
    repeated_node_names.FIX,
    unsorted_nodes.FIX,
    sparse_weights.FIX,
    empty_bias.FIX,
    local_functions.FIX,
    foldable_if.FIX,
    lost_sign.FIX,
    folded_pad.FIX,
    model_inputs.FIX,
    shadowed_names.FIX,
    verification.FIX,
    grown_files.FIX,
    skipped_subgraphs.FIX,
    constant_weights.FIX,
    untyped_tensors.FIX,
    old_opsets.FIX,
    gemm_to_matmul.FIX,
    listed_gemms.FIX,
    # The plan: first which nodes are quantized, then their operands, then the copies that these need.
    static_branches.FIX,
    captured_pairs.FIX,
    default_session.FIX,
    last_check.FIX,
    range_types.FIX,
    nothing_quantized.FIX,
    float_weights.FIX,
    contrib_operators.FIX,
    unsupported_nodes.FIX,
    subgraph_weights.FIX,
    positions_and_lengths.FIX,
    large_angles.FIX,
    log_spectra.FIX,
    unvaried_settings.FIX,
    slow_states.FIX,
    wiped_channels.FIX,
    one_class_softmax.FIX,
    sure_softmax.FIX,
    short_windows.FIX,
    unscalable_ranges.FIX,
    masked_scores.FIX,
    small_probabilities.FIX,
    zero_inputs.FIX,
    unequal_concat.FIX,
    float16_operators.FIX,
    float16_ranges.FIX,
    restricted_scales.FIX,
    float8_ranges.FIX,
    float8_constants.FIX,
    float8_clamps.FIX,
    gemm_factors.FIX,
    gemm_bias_shape.FIX,
    channel_axes.FIX,
    empty_tensors.FIX,
    exact_operands.FIX,
    tied_weights.FIX,
    bias_copies.FIX,
    block_weights.FIX,
    conv_integer.FIX,
    channel_weight_type.FIX,
    lstm_weight_type.FIX,
    dropped_clamps.FIX,
    clamped_outputs.FIX,
    pad_values.FIX,
    softmax_axis.FIX,
    skipped_softmax.FIX,
    subgraph_domains.FIX,
    subgraph_order.FIX,
    dropped_tensors.FIX,
    borrowed_scales.FIX,
    converted_outputs.FIX,
    subgraph_scales.FIX,
    propagated_pairs.FIX,
    clipped_inputs.FIX,
    float8_fusions.FIX,
    session_bias.FIX,
    unfusable_scales.FIX,
    unread_pairs.FIX,
    missing_kernels.FIX,
    ir_version.FIX,
    slow_convolutions.FIX,
    # Around `quantize_model`: what follows the marks may rely on names being unique.
    passed_inputs.FIX,
    name_clashes.FIX,
    bias_saturation.FIX,
    vanishing_bias.FIX,
    # Calibration
    bad_samples.FIX,
    minmax_fold.FIX,
    calibration_graph.FIX,
    custom_operators.FIX,
    memory_pattern.FIX,
    histogram_samples.FIX,
    histogram_bins.FIX,
    calibration_table.FIX,
    # The last of the checks, as it may put another result in place of the one that they have seen.
    ruined_results.FIX,
    # Speed
    shape_lookups.FIX,
    repeated_layers.FIX,
    preprocess_weights.FIX,
    quantize_weights.FIX,
    graph_indexes.FIX,
    subgraph_ranges.FIX,
    channel_vectors.FIX,
    single_numbers.FIX,
    direct_minmax.FIX,
    run_order.FIX,
    percentile_tail.FIX,
    entropy_one_pass.FIX,
    entropy_search.FIX,
    # The other tools
    *tools.FIXES,
)

FINGERPRINTS = Fingerprints(Path(__file__).with_name("fingerprints.json"))
# onnxruntime.transformers imports the shape inference a second time, under its bare name.
_ALIASES = {shape_view.MODULE: "symbolic_shape_infer", **tools.ALIASES}
INSTALLER = Installer(CATALOGUE, release.version, FINGERPRINTS, _ALIASES)
