"""Every fix, in the order in which its steps and patches run. Within one seam, earlier wraps later."""

from __future__ import annotations

from pathlib import Path

from ortquant_fixes.fixes import release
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
from ortquant_fixes.fixes.files import callers_objects, input_folder, preprocess_outputs, release_check, whole_outputs
from ortquant_fixes.fixes.hosts import shape_view
from ortquant_fixes.fixes.preprocessing import (
    foldable_if,
    local_functions,
    model_inputs,
    preprocess_stages,
    repeated_node_names,
    unsorted_nodes,
    verification,
)
from ortquant_fixes.fixes.quantizer import (
    bias_copies,
    bias_saturation,
    borrowed_scales,
    channel_axes,
    clamped_outputs,
    constant_weights,
    conv_integer,
    dropped_clamps,
    dropped_tensors,
    empty_bias,
    float16_operators,
    float16_ranges,
    float16_softmax,
    gemm_bias_shape,
    gemm_factors,
    gemm_to_matmul,
    ir3_models,
    last_check,
    listed_gemms,
    misspelt_options,
    name_clashes,
    nothing_quantized,
    old_opsets,
    opset_imports,
    pad_values,
    passed_inputs,
    sparse_weights,
    subgraph_domains,
    subgraph_order,
    tied_weights,
    unscalable_ranges,
    unsupported_nodes,
    untyped_tensors,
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
from ortquant_fixes.patching.fingerprints import Fingerprints
from ortquant_fixes.patching.installer import Installer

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
    misspelt_options.FIX,
    opset_imports.FIX,
    repeated_node_names.FIX,
    unsorted_nodes.FIX,
    sparse_weights.FIX,
    empty_bias.FIX,
    local_functions.FIX,
    foldable_if.FIX,
    model_inputs.FIX,
    verification.FIX,
    constant_weights.FIX,
    untyped_tensors.FIX,
    old_opsets.FIX,
    gemm_to_matmul.FIX,
    listed_gemms.FIX,
    # The plan: first which nodes are quantized, then their operands, then the copies that these need.
    last_check.FIX,
    nothing_quantized.FIX,
    unsupported_nodes.FIX,
    unscalable_ranges.FIX,
    float16_operators.FIX,
    float16_softmax.FIX,
    float16_ranges.FIX,
    gemm_factors.FIX,
    gemm_bias_shape.FIX,
    channel_axes.FIX,
    tied_weights.FIX,
    bias_copies.FIX,
    conv_integer.FIX,
    dropped_clamps.FIX,
    clamped_outputs.FIX,
    pad_values.FIX,
    subgraph_domains.FIX,
    subgraph_order.FIX,
    dropped_tensors.FIX,
    borrowed_scales.FIX,
    ir3_models.FIX,
    # Around `quantize_model`: what follows the marks may rely on names being unique.
    passed_inputs.FIX,
    name_clashes.FIX,
    bias_saturation.FIX,
    # Calibration
    bad_samples.FIX,
    minmax_fold.FIX,
    calibration_graph.FIX,
    custom_operators.FIX,
    memory_pattern.FIX,
    histogram_samples.FIX,
    histogram_bins.FIX,
    calibration_table.FIX,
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
    entropy_search.FIX,
)

FINGERPRINTS = Fingerprints(Path(__file__).with_name("fingerprints.json"))
# onnxruntime.transformers imports the shape inference a second time, under its bare name.
INSTALLER = Installer(CATALOGUE, release.version, FINGERPRINTS, twins={shape_view.MODULE: "symbolic_shape_infer"})
