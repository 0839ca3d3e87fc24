"""Catch upstream's shape rules where they give a wrong shape or type. A rule is its method for one operator.

A rule is skipped for the nodes that it is known to get wrong: `_UNRELIABLE` has a test for each such operator. The
result of every other rule is compared with onnx's own inference, and dropped if the two contradict each other. Either
way `shape-fallback` then infers the outputs.
"""

from __future__ import annotations

from collections.abc import Callable

import sympy
from onnx import NodeProto, TensorProto, TypeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts import shape_loop
from ortquant_fixes.fixes.hosts.shape_view import View
from ortquant_fixes.fixes.shapes import second_opinions, slices
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.functions import called_key, local_functions
from ortquant_fixes.graph.types import dims_of, is_typed
from ortquant_fixes.patching.fix import Fix, Step

_RULE_DOMAINS = ("ai.onnx", "com.microsoft", "com.ms.", "org.pytorch")
_INDEX_TYPES = (TensorProto.INT32, TensorProto.INT64)
_MOST_FILLED = 2**20


def _arrives_at_run_time(view: View, node: NodeProto, *positions: int) -> bool:
    """Return whether one of these inputs is present, but its values are not known before the model runs."""
    names = [walk.operand(node, position) for position in positions]
    return any(name and view.numbers(name) is None for name in names)


def _is_symbolic(view: View, name: str, axis: int | None = None) -> bool:
    dims = view.dims(name)
    return dims is None or not all(isinstance(size, int) for size in (dims if axis is None else [dims[axis]]))


def _split(view: View, node: NodeProto) -> bool:
    """Return whether a Split may be uneven with unknown sizes, because upstream then assumes an even split."""
    if walk.operand(node, 1):
        return _arrives_at_run_time(view, node, 1)
    may_be_uneven = walk.attribute(node, "num_outputs", 1) > 1
    return may_be_uneven and _is_symbolic(view, node.input[0], walk.attribute(node, "axis", 0))


def _squeeze(view: View, node: NodeProto) -> bool:
    """Return whether it is unknown which axes a Squeeze removes."""
    if walk.attribute(node, "axes") or view.length(walk.operand(node, 1)):
        return _arrives_at_run_time(view, node, 1)
    return _is_symbolic(view, node.input[0])  # Without axes, the rank depends on which symbols are 1.


def _reduce(view: View, node: NodeProto) -> bool:
    """Return whether a reduction has an empty list of axes, which means all, or none with `noop_with_empty_axes`."""
    return view.length(walk.operand(node, 1)) == 0


def _reshape(view: View, node: NodeProto) -> bool:
    """Return whether a Reshape has `allowzero` and a 0 in its shape. Upstream copies the input's size there anyway."""
    target = view.value(walk.operand(node, 1)) if walk.attribute(node, "allowzero", 0) else None
    return target is not None and any(size == 0 for size in target.flat)


def _resize(view: View, node: NodeProto) -> bool:
    """Return whether a Resize has `axes`, an aspect ratio policy or an empty `sizes`, which upstream all misreads."""
    if walk.attribute(node, "axes") or walk.attribute(node, "keep_aspect_ratio_policy", b"stretch") != b"stretch":
        return True
    return view.length(walk.operand(node, 3)) == 0 and view.value(node.input[3]) is not None


def _einsum(view: View, node: NodeProto) -> bool:
    """Return whether upstream misreads an Einsum. It reads letters from the right, with the last operand's sizes."""
    terms, arrow, result = walk.attribute(node, "equation").decode().replace(" ", "").partition("->")
    shapes = [view.dims(name) or [] for name in node.input]
    sizes: dict[object, list[object]] = {}
    for term, shape in zip(terms.split(","), shapes, strict=True):
        letters = term.removeprefix("...")
        leading = shape[: len(shape) - len(letters)]
        for key, size in [*zip(letters[::-1], shape[::-1], strict=False), ("...", leading)]:
            sizes.setdefault(key, []).append(size)
    free = [letter for letter in terms if letter.isalpha() and terms.count(letter) == 1]
    misplaced = any("..." in term.removeprefix("...") for term in (*terms.split(","), result))
    unsorted = not arrow and free != sorted(free)
    may_grow = (
        found[-1] != other and (found[-1] == 1 or isinstance(found[-1], str)) and other != 1
        for key, found in sizes.items()
        if key != "..." and str(key) in result
        for other in found
    )
    ellipses_differ = any(leading and leading != sizes["..."][-1] for leading in sizes["..."])
    return misplaced or unsorted or ellipses_differ or any(may_grow)


def _scan(view: View, node: NodeProto) -> bool:
    """Return whether upstream misreads a Scan. It removes the first axis of the scanned size, not the scanned axis."""
    count = walk.attribute(node, "num_scan_inputs")
    for name, axis in zip(node.input[-count:], walk.attribute(node, "scan_input_axes", [0] * count), strict=True):
        dims = view.dims(name) or []
        if len(set(dims[dims.index(dims[axis]) : axis % len(dims) + 1])) > 1:
            return True
    return view.opset < 9


def _fills_too_much(view: View, node: NodeProto) -> bool:
    """Return whether an int64 ConstantOfShape is too large for upstream, which builds its whole result in memory."""
    shape = view.numbers(node.input[0])
    is_tracked = getattr(walk.attribute(node, "value"), "data_type", None) == TensorProto.INT64
    return is_tracked and shape is not None and shape.astype(float).prod() > _MOST_FILLED


def _array_feature_extractor(view: View, node: NodeProto) -> bool:
    """Return whether the data's rank is below 2 or the indices are no vector, which upstream gets wrong."""
    data_rank, index_rank = (len(view.dims(name) or ()) for name in node.input)
    return data_rank < 2 or index_rank != 1


# For each operator, whether upstream's rule would get this node wrong.
_UNRELIABLE: dict[str, Callable[[View, NodeProto], bool]] = {
    "ArrayFeatureExtractor": _array_feature_extractor,
    "Attention": lambda _, node: node.domain in walk.DEFAULT_DOMAINS,
    "ConstantOfShape": _fills_too_much,
    "Einsum": _einsum,
    "GatherND": lambda _, node: bool(walk.attribute(node, "batch_dims", 0)),
    "Pad": lambda _, node: bool(walk.operand(node, 3)),
    "ReduceMean": _reduce,
    "ReduceSum": _reduce,
    "Reshape": _reshape,
    "Resize": _resize,
    "Scan": _scan,
    "Slice": lambda view, node: _arrives_at_run_time(view, node, 3, 4),
    "Split": _split,
    "SplitToSequence": lambda view, node: not _splits_in_one(view, node),
    "Squeeze": _squeeze,
}


def _splits_in_one(view: View, node: NodeProto) -> bool:
    """Return whether a SplitToSequence gives one tensor, which is the only case that upstream gets right."""
    return view.dims(walk.operand(node, 1)) == [1] and view.numbers(node.input[1]) is not None


def _is_unreliable(view: View, node: NodeProto) -> bool:
    if node.op_type not in view.inference.dispatcher_:
        return False
    if node.domain and not node.domain.startswith(_RULE_DOMAINS):
        # Rules are found by operator name alone. Vendors' copies of onnxruntime's own operators keep theirs.
        is_local = called_key(node) in local_functions(view.inference.out_mp_)
        return is_local or bool(second_opinions.by_session(view, node))
    return node.op_type in _UNRELIABLE and _UNRELIABLE[node.op_type](view, node)


def _contradicts(ours: TypeProto, theirs: TypeProto) -> bool:
    if not is_typed(ours) or not is_typed(theirs):
        return False
    if (
        ours.WhichOneof("value") != theirs.WhichOneof("value")
        or ours.tensor_type.elem_type != theirs.tensor_type.elem_type
    ):
        return True
    first, second = dims_of(ours), dims_of(theirs)
    if first is None or second is None:
        return False
    return len(first) != len(second) or any(
        isinstance(a, int) and isinstance(b, int) and a != b for a, b in zip(first, second, strict=True)
    )


def _correct_same_padding(view: View, node: NodeProto) -> None:
    """Round symbolic output sizes up under SAME padding, where upstream rounds them down."""
    strides = walk.attribute(node, "strides", [])
    if walk.attribute(node, "auto_pad", b"").startswith(b"SAME") and any(stride > 1 for stride in strides):
        sizes = view.inference._get_sympy_shape(node, 0)[2:]
        spatial = [view.label((size + stride - 1) // stride) for size, stride in zip(sizes, strides, strict=True)]
        for name in filter(None, node.output):
            view.set_dims(name, [*(view.dims(name) or ())[:2], *spatial])


def _correct_float_range(view: View, node: NodeProto) -> None:
    """Drop the inferred length of a Range with fractional bounds, which upstream truncates to integers."""
    values = [view.value(name) for name in node.input]
    if any(
        value is not None and not sympy.sympify(value.item()).is_integer and value.item() % 1 != 0 for value in values
    ):
        shape_loop.forget_outputs(view, node)


_CORRECTIONS: dict[str, Callable[[View, NodeProto], None]] = {
    **dict.fromkeys(("Conv", "MaxPool", "AveragePool"), _correct_same_padding),
    "Range": _correct_float_range,
    "Slice": slices.correct_lengths,
}


def _correct(view: View, node: NodeProto, without_constants: list[TypeProto]) -> None:
    if node.domain not in walk.DEFAULT_DOMAINS or node.op_type in ("If", "Loop", "Scan", "Constant"):
        return
    if node.op_type in _CORRECTIONS:
        _CORRECTIONS[node.op_type](view, node)
    opinion = dict(zip(node.output, without_constants, strict=True))
    takes_indices = any(view.type(name).tensor_type.elem_type in _INDEX_TYPES for name in node.input[1:])
    if node.op_type != "Slice" and (takes_indices or node.op_type == "Resize" or not is_typed(without_constants[0])):
        opinion = second_opinions.by_onnx(view, node)
    if any(_contradicts(view.type(name), kind) for name, kind in opinion.items()):
        shape_loop.forget_outputs(view, node)


def _probe() -> bool:
    text = "g (float[7] x) => (float[A] y, float[B] z) { y, z = Split<num_outputs = 2>(x) }"
    return probing.inferred(probing.model(text, opset=18))["y"] != [4]


FALSE_SHAPES = Fix(
    name="false-shapes",
    fault="Shape inference gives wrong shapes or types for Resize, Split, Squeeze, Reshape, Slice, GatherND, "
    "reductions and others.",
    releases=">=1.16",
    probe=_probe,
    cure=(
        Step(shape_loop.SKIP_RULE, _is_unreliable),
        Step(shape_loop.CORRECT, _correct),
    ),
    needs=("shape-fallback",),
    report="microsoft/onnxruntime#32376",
)
