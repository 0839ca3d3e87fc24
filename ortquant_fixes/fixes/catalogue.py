"""Every fix, in the order in which its steps and patches run. Within one seam, earlier wraps later."""

from __future__ import annotations

from ortquant_fixes.fixes import release
from ortquant_fixes.fixes.calibration import (
    calibration_graph,
    calibration_table,
    custom_operators,
    direct_minmax,
    entropy_search,
    histograms,
    memory_pattern,
    minmax,
    percentile_tail,
    run_order,
)
from ortquant_fixes.fixes.files import read_only_inputs, release_check, weights_on_disk, whole_outputs
from ortquant_fixes.fixes.preprocessing import foldable_if, interface, local_functions, pipeline, verification
from ortquant_fixes.fixes.quantizer import (
    bias_copies,
    bias_saturation,
    channel_axes,
    channel_vectors,
    clamps,
    constant_weights,
    conv_integer,
    gemm_lowering,
    gemm_operands,
    graph_form,
    graph_indexes,
    half_precision,
    last_check,
    name_clashes,
    old_opsets,
    single_numbers,
    subgraph_ranges,
    subgraph_reads,
    tied_weights,
    unknown_options,
    unscalable_ranges,
    unsupported_nodes,
    untyped_tensors,
)
from ortquant_fixes.fixes.shapes import (
    constant_attributes,
    control_flow,
    declared_outputs,
    fallback,
    false_shapes,
    false_values,
    lookups,
    repeated_layers,
    view,
)
from ortquant_fixes.patching.installer import Installer

CATALOGUE = (
    # Shapes
    constant_attributes.FIX,
    fallback.FIX,
    false_shapes.FIX,
    false_values.FIX,
    control_flow.FIX,
    declared_outputs.FIX,
    lookups.FIX,
    repeated_layers.FIX,
    # Preprocessing. Its rewrites serve the quantizer too, once the user's names are checked and the graph is sorted.
    pipeline.FIX,
    release_check.FIX,
    weights_on_disk.FIX,
    unknown_options.FIX,
    graph_form.FIX,
    local_functions.FIX,
    foldable_if.FIX,
    interface.FIX,
    verification.FIX,
    # The model that the quantizer gets. Types come before the opset, as float16 needs a later one.
    constant_weights.FIX,
    untyped_tensors.FIX,
    old_opsets.FIX,
    gemm_lowering.FIX,
    # The plan: first which nodes are quantized, then their operands, then the copies that these need.
    whole_outputs.FIX,
    last_check.FIX,
    unsupported_nodes.FIX,
    unscalable_ranges.FIX,
    half_precision.FIX,
    gemm_operands.FIX,
    channel_axes.FIX,
    tied_weights.FIX,
    bias_copies.FIX,
    conv_integer.FIX,
    clamps.FIX,
    subgraph_reads.FIX,
    # Around `quantize_model`: what follows the marks may rely on names being unique.
    name_clashes.FIX,
    bias_saturation.FIX,
    graph_indexes.FIX,
    subgraph_ranges.FIX,
    channel_vectors.FIX,
    single_numbers.FIX,
    # Files
    read_only_inputs.FIX,
    # Calibration. The direct way postpones the graph and the session that follow it.
    minmax.FIX,
    direct_minmax.FIX,
    calibration_graph.FIX,
    custom_operators.FIX,
    memory_pattern.FIX,
    run_order.FIX,
    histograms.FIX,
    percentile_tail.FIX,
    entropy_search.FIX,
    calibration_table.FIX,
)

# onnxruntime.transformers imports the shape inference a second time, under its bare name.
INSTALLER = Installer(CATALOGUE, release.version, twins={view.MODULE: "symbolic_shape_infer"})
