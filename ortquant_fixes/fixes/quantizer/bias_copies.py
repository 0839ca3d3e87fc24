"""Each user of a shared bias gets its own copy, at its own scale and under a free name."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from typing import Any

from onnx import TensorProto

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.quantizer.plan import Plan
from ortquant_fixes.fixes.quantizer.planning import PLAN
from ortquant_fixes.fixes.quantizer.preparation import Mode
from ortquant_fixes.fixes.quantizer.roles import Kind
from ortquant_fixes.fixes.quantizer.uses import Use, Uses, shared_initializers
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES, release_is
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Patch, Step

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
    biases = [use for use in uses.quantized if use.role.kind is Kind.BIAS]
    has_other_role = len(biases) < len(uses.quantized)
    is_qdq = plan.mode is Mode.QDQ
    if is_qdq and name in plan.quantizer.tensor_quant_overrides.overrides:
        return []  # Upstream quantizes it as a weight, once for all.
    # In QDQ a bias with another role is quantized for that role alone, which serves every reader.
    becomes_int32 = not is_qdq or (plan.quantizer.quantize_bias and not has_other_role)
    one_each = is_qdq and release_is(_COPIES_BY_ITSELF)
    groups: dict[object, list[Use]] = {}
    for use in biases if becomes_int32 or one_each else ():
        groups.setdefault(use.position if one_each else tuple(use.node.input[:2]), []).append(use)
    original_is_needed = becomes_int32 and (uses.is_read_as_float or has_other_role or (uses.is_output and not is_qdq))
    return list(groups.values())[0 if original_is_needed else 1 :]


def _copy_biases(plan: Plan) -> None:
    groups = [group for name, uses in shared_initializers(plan).items() for group in _groups_to_copy(plan, name, uses)]
    name_copy = _namer(plan.quantizer, plan.names) if groups else str
    for group in sorted(groups, key=lambda group: group[0].position):
        source = group[0].node.input[group[0].slot]
        copy = plan.add_variant(source, name_copy(source))
        for use in group:
            use.node.input[use.slot] = copy


def _dup_initializer(_proceed: Any, quantizer: Any, initializer: TensorProto) -> TensorProto:
    copy = copy_of(initializer)
    copy.name = _namer(quantizer, Names.of_values(quantizer.model.graph()))(initializer.name)
    quantizer.model.add_initializer(copy)
    return copy


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { b0 = Gemm(x, w, b)  y = Gemm(b0, v, b) }"
    source = probing.model(text, w=(4, 4), v=(4, 4), b=(4,))
    result = probing.static(source, reduce_range=True)
    return probing.differs(source, result) or len({n.input[2] for n in result.graph.node if n.op_type == "Gemm"}) < 2


FIX = Fix(
    name="bias-copies",
    fault="The users of a shared bias get one scale, or a copy whose name the model already has.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    steps=(Step(PLAN, _copy_biases),),
    patches=(Patch(seams.qdq("_dup_initializer", "initializer"), _dup_initializer, _COPIES_BY_ITSELF),),
    report='microsoft/onnxruntime: "Initializer duplication method in QDQQuantizer ignores existing value_info '
    'tensor with same name"',
)
