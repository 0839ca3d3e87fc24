"""Each layer that shares a bias gets its own copy of it, under a name that is free.

A bias is stored as int32 at the product of its layer's input scale and weight scale, so two layers cannot share one.
Before 1.20.1 upstream gives them all the first layer's scale. Later releases make copies, but under names that may be
taken, and they find each layer by its node's name, which is optional.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from onnx import TensorProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import Form, Use, Uses, shared_initializers
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import release_is

NameGenerator = Callable[[str, Container[str]], str]
_COPIES_BY_ITSELF = ">=1.20.1"
_chosen: NameGenerator | None = None


def set_name_generator(generator: NameGenerator | None) -> None:
    """Name the copies of a shared bias with `generator(name, taken)`. None brings back the default."""
    global _chosen
    _chosen = generator


class _Numbering:
    """Upstream's name when it is free: the bias's name, and one more than any number after it in an initializer's."""

    def __init__(self, initializers: Iterable[str]) -> None:
        self.largest: dict[str, int] = {}
        for name in initializers:
            self._record(name)

    def _record(self, name: str) -> None:
        # Upstream reads the rest of a name with int(), which also takes signs, spaces and underscores.
        digits = re.match(r"[\d_+\s-]{0,40}", name[::-1])
        for cut in range(len(name) - (digits.end() if digits else 0), len(name)):
            with suppress(ValueError):
                self.largest[name[:cut]] = max(int(name[cut:]), self.largest.get(name[:cut], -1))

    def __call__(self, name: str, taken: Container[str]) -> str:
        number = self.largest.get(name, -1) + 1
        while f"{name}{number}" in taken:
            number += 1
        self._record(f"{name}{number}")
        return f"{name}{number}"


def _namer(quantizer: Any, names: Names) -> Callable[[str], str]:
    generator = getattr(quantizer, "name_generator", None) or _chosen
    generate = generator or _Numbering(tensor.name for tensor in quantizer.model.initializer())

    def name_copy(name: str) -> str:
        fresh = generate(name, names.taken)
        if not isinstance(fresh, str) or not fresh or fresh in names.taken:
            raise OrtQuantError(f"The name generator gave {fresh!r} for a copy of {name!r}. It must give a free name.")
        return fresh

    return name_copy


def _groups_to_copy(plan: Plan, name: str, uses: Uses) -> list[list[Use]]:
    """The uses of the initializer `name` that need a copy, in groups that can share one."""
    biases = [use for use in uses.quantized if use.role.form is Form.BIAS]
    has_other_role = len(biases) < len(uses.quantized)
    is_qdq = plan.mode is Mode.QDQ
    if is_qdq and name in plan.overrides:
        return []  # Upstream quantizes it as a weight, once for all.
    # In QDQ a bias that is also, say, an Add's operand is quantized as that alone, which serves every reader.
    becomes_int32 = not is_qdq or (plan.quantizer.quantize_bias and not has_other_role)
    upstream_copies_for_each = is_qdq and release_is(_COPIES_BY_ITSELF)
    if not (becomes_int32 or upstream_copies_for_each):
        return []
    groups: dict[object, list[Use]] = {}
    for use in biases:
        # Layers with the same input and weight have the same scale, and need no copies between them.
        key = use.position if upstream_copies_for_each else tuple(use.node.input[:2])
        groups.setdefault(key, []).append(use)
    is_needed_as_float = uses.is_read_as_float or has_other_role or (uses.is_output and not is_qdq)
    if becomes_int32 and is_needed_as_float:
        return list(groups.values())
    return list(groups.values())[1:]  # The first group keeps the original.


def _upstream_copies_well(plan: Plan, uses: Uses) -> bool:
    """Upstream finds each layer by its node's name, and expects every reader to take the tensor as a bias."""
    are_named_biases = all(use.role.form is Form.BIAS and use.node.name for use in uses.quantized)
    return plan.mode is Mode.QDQ and release_is(_COPIES_BY_ITSELF) and are_named_biases and not uses.is_read_as_float


def _copy_biases(plan: Plan, leaves_upstream_its_share: bool = False) -> None:
    """Upstream's own copies take quadratic time, but other people's code may count on seeing them made."""
    groups = []
    for name, uses in shared_initializers(plan).items():
        if not (leaves_upstream_its_share and _upstream_copies_well(plan, uses)):
            groups += _groups_to_copy(plan, name, uses)
    if not groups:
        return
    name_copy = _namer(plan.quantizer, plan.names)
    for group in sorted(groups, key=lambda group: group[0].position):
        source = group[0].node.input[group[0].slot]
        copy = plan.add_variant(source, name_copy(source))
        for use in group:
            use.node.input[use.slot] = copy


def _name_copy(proceed: Any, quantizer: Any, initializer: TensorProto) -> Any:
    name = _namer(quantizer, Names.of_values(quantizer.model.graph()))(initializer.name)
    copy = proceed(quantizer, initializer)
    if copy.name != name:
        log_change(BIAS_COPIES, [f"the copy of {initializer.name!r}"])
        copy.name = quantizer.model.initializer()[-1].name = name
    return copy


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { b0 = Gemm(x, w, b)  y = Gemm(b0, v, b) }"
    source = probing.model(text, w=(4, 4), v=(4, 4), b=(4,))
    result = probing.static(source, reduce_range=True)
    return probing.differs(source, result) or len({n.input[2] for n in result.graph.node if n.op_type == "Gemm"}) < 2


_NAME_COPY = Patch(seams.qdq("_dup_initializer", "initializer"), _name_copy, _COPIES_BY_ITSELF)
BIAS_COPIES = Fix(
    name="bias-copies",
    fault="The users of a shared bias get one scale, or a copy whose name the model already has.",
    probe=_probe,
    cure=(
        Step(PLAN, _copy_biases),
        _NAME_COPY,
    ),
    relies_on=(seams.QUANTIZER,),
    fallback=(Step(PLAN, partial(_copy_biases, leaves_upstream_its_share=True)), _NAME_COPY),
    report='microsoft/onnxruntime: "Initializer duplication method in QDQQuantizer ignores existing value_info '
    'tensor with same name"',
)
