"""The layouts in which MatMulNBits takes a weight, and which of them the installed onnxruntime can run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ortquant_fixes.graph.dataflow import Array
from ortquant_fixes.runtime.release import release_is

BITS = (4, 8)
# Most releases also load larger blocks, and then compute wrong results.
BLOCK_SIZES = (16, 32, 64, 128, 256)
_WITH_8_BIT_KERNELS = ">=1.23"  # 1.22 has them for some processors and accuracy levels only.


class Blocks(NamedTuple):
    """A weight as MatMulNBits reads it. Each array has a row per output channel."""

    levels: Array
    scales: Array
    zero_points: Array | None = None

    @classmethod
    def joined(cls, parts: Sequence[Blocks], axis: int) -> Blocks:
        """Concatenate parts of a weight along its output channels (axis 0) or its input channels (axis 1)."""
        if len(parts) == 1:
            return parts[0]
        return cls(*(np.concatenate(arrays, axis) for arrays in zip(*parts, strict=True) if arrays[0] is not None))


def _two_per_byte(levels: Array) -> Array:
    packed = levels[..., ::2].copy()
    packed[..., : levels.shape[-1] // 2] |= levels[..., 1::2] << 4
    return packed


@dataclass(frozen=True)
class Format:
    """How one weight is stored.

    `in_halves` emulates 8 bits with the 4-bit kernel, for releases without an 8-bit one. Each byte is read as two 4-bit
    weights, and the input of the lower half is divided by 16.
    """

    bits: int
    block_size: int
    has_zero_points: bool
    in_halves: bool = False

    @classmethod
    def of(cls, bits: int, block_size: int, is_table: bool) -> Format:
        """Return the format for the installed release. An embedding table gets no zero points, for faster lookups."""
        if bits == 8 and not release_is(_WITH_8_BIT_KERNELS):
            return cls(bits, min(block_size, BLOCK_SIZES[-1] // 2), has_zero_points=False, in_halves=True)
        return cls(bits, block_size, has_zero_points=not is_table)

    @property
    def top_level(self) -> int:
        return (1 << self.bits) - 1

    @property
    def default_zero_point(self) -> int:
        return 0x88 if self.in_halves else 1 << (self.bits - 1)

    @property
    def scale_factor(self) -> int:
        """The ratio of a stored scale to the step between two integer levels."""
        return 16 if self.in_halves else 1

    def block_count(self, rows: int) -> int:
        return -(-rows // self.block_size)

    def saves_space(self, rows: int, bytes_per_value: int) -> bool:
        block = self.block_size * self.bits // 8 + bytes_per_value + self.has_zero_points
        return self.block_count(rows) * block < rows * bytes_per_value

    def attributes(self, rows: int, columns: int) -> dict[str, int]:
        parts = 2 if self.in_halves else 1
        return {"K": rows * parts, "N": columns, "bits": self.bits // parts, "block_size": self.block_size * parts}

    def packed(self, levels: Array, steps: Array, zero_points: Array) -> Blocks:
        """Pack a rounded weight for MatMulNBits.

        The arguments have a column per output channel. `levels` has a row per input channel, and the others a row per
        block.
        """
        pack = _two_per_byte if self.bits == 4 else np.ascontiguousarray
        zero_points = zero_points.astype(np.uint8)
        padding = zero_points[-1:].repeat(-len(levels) % self.block_size, axis=0)
        in_blocks = np.concatenate([levels, padding]).T.reshape(levels.shape[1], -1, self.block_size)
        scales = steps.T * self.scale_factor
        return Blocks(pack(in_blocks), scales, pack(zero_points.T) if self.has_zero_points else None)
