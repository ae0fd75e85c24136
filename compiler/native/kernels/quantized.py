"""Dense layers in int8: one kernel rounds the input to codes, and another multiplies them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gcodec.compiler.native.kernels.base import Frame, Work
from gcodec.compiler.native.kernels.dense import Dense, Product
from gcodec.compiler.native.kernels.integers import CodeProducts, code_products
from gcodec.compiler.native.kernels.product import Factor, Tiling
from gcodec.compiler.native.kernels.rowwise import Rowwise
from gcodec.compiler.native.kernels.script import Expr, convert, each, let, rounded, splat
from gcodec.compiler.ops import HIGHEST_CODE, LOWEST_CODE, Array
from gcodec.compiler.quantize import weight_steps


@dataclass(frozen=True)
class Quantize(Rowwise):
    """Operands: the features, each column's origin and steps to a unit, and the codes."""

    @property
    def words(self) -> int:
        """In a row of codes."""
        return self.stride(self.width) // code_products(self.target.isa).per_word

    def emit(self, frame: Frame) -> None:
        form, lanes, stride = code_products(self.target.isa), self.lanes, self.stride(self.width)
        x, origins, scales, codes = frame.operand(), frame.operand(), frame.operand(), frame.operand(form.codes)
        low, high = (splat(float(code), lanes) for code in (LOWEST_CODE, HIGHEST_CODE))
        with self.task_nodes(frame) as row:
            for index in each(stride // lanes, longest=8):
                at = index * lanes
                steps = let((x.load(row * stride + at, lanes) - origins.load(at, lanes)) * scales.load(at, lanes))
                code = rounded(self.smaller(let(self.larger(steps, low)), high)) + splat(form.offset, lanes)
                codes.store(row * stride + at, convert(code, form.codes))


@dataclass(frozen=True)
class IntegerDense(Dense):
    """Operands: the inputs' codes, the three arrays of `pack`, the bias, and the output."""

    @property
    def form(self) -> CodeProducts:
        return code_products(self.target.isa)

    @cached_property
    def tiling(self) -> Tiling:
        return Tiling.choose(self.target.isa, self.width, self.one_row, self.form.spare_registers)

    @property
    def words(self) -> tuple[int, ...]:
        return tuple(-(-depth // self.form.per_word) for depth in self.depths)

    @property
    def cycles(self) -> Work:
        return super().cycles * (1 / self.form.per_word)

    def pack(self, weight: Array) -> tuple[Array, Array, Array]:
        """The weights' words, what each sum starts from, and what a unit of each sum is worth."""
        whole, step = weight_steps(weight)
        parts = np.split(whole, np.cumsum(self.depths)[:-1], axis=1)
        padded = np.hstack([np.pad(part, ((0, 0), (0, -part.shape[1] % self.form.per_word))) for part in parts])
        words = np.ascontiguousarray(padded, f"<i{4 // self.form.per_word}").view("<i4")
        starts = np.pad(-self.form.offset * whole.sum(axis=1), (0, -self.width % self.lanes)).astype("<i4")
        return self.form.arranged(np.ascontiguousarray(self.tiling.panels.pack(words))), starts, step

    def product(self, frame: Frame) -> Product:
        lanes, form = self.lanes, self.form
        factors = [
            Factor(frame.operand("int32"), words, self.stride(depth) // form.per_word)
            for words, depth in zip(self.words, self.depths, strict=True)
        ]
        weights, starts, steps, bias = (frame.operand(dtype) for dtype in ("int32", "int32", "float32", "float32"))

        def tile(row: Expr, height: int, panel: Expr, columns: Sequence[Expr]) -> list[list[Expr]]:
            initial = [let(starts.load(column, lanes)) for column in columns]
            sums = self.tiling.multiply(factors, row, height, weights, panel, initial, form.multiply_add)
            return [
                [
                    self.multiply_add(convert(total, "float32"), steps.load(column, lanes), bias.load(column, lanes))
                    for total, column in zip(totals, columns, strict=True)
                ]
                for totals in sums
            ]

        return tile
