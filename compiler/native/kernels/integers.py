"""Products of small integers, packed in int32 words. Each adds a word's products to its lane, exactly."""

from dataclasses import dataclass

import numpy as np
from tvm import tirx

from gcodec.compiler.native.kernels.script import Expr, convert, dtype_of, lanes_of, let, vector
from gcodec.compiler.ops import LOWEST_CODE, Array
from gcodec.targets.isa import ARMHF, Isa

_PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def unpacked(words: Expr, dtype: str) -> Expr:
    return tirx.reinterpret(vector(dtype, lanes_of(words) * 4 // np.dtype(dtype).itemsize), words)


def packed(values: Expr, per_word: int) -> Expr:
    return tirx.reinterpret(vector("int32", lanes_of(values) // per_word), values)


def _call(name: str, total: Expr, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype_of(total), f"llvm.{name}", *operands)


def add_pair_products(isa: Isa, a: Expr, b: Expr, total: Expr) -> Expr:
    """Of two int16 a word, on x86. With VNNI, LLVM makes the two instructions one."""
    return total + _call(f"x86.{_PAIR_PRODUCTS[isa.lanes]}", total, unpacked(a, "int16"), unpacked(b, "int16"))


@dataclass(frozen=True)
class CodeProducts:
    """How an instruction set multiplies codes by weights. All give the same sums.

    This one is for x86 without VNNI, which widens both, since its product of bytes would saturate.
    """

    isa: Isa
    codes = "int16"

    @property
    def spare_registers(self) -> int:
        """What a product needs beside its sums and weights."""
        return 2 if self.per_word == 2 else 1

    @property
    def per_word(self) -> int:
        return 4 // np.dtype(self.codes).itemsize

    @property
    def offset(self) -> int:
        """What is added to a code as it is stored."""
        return -LOWEST_CODE if self.codes == "uint8" else 0

    def arranged(self, weights: Array) -> Array:
        return weights

    def multiply_add(self, codes: Expr, weights: Expr, total: Expr) -> Expr:
        return add_pair_products(self.isa, codes, weights, total)


class _Vnni(CodeProducts):
    codes = "uint8"

    def multiply_add(self, codes: Expr, weights: Expr, total: Expr) -> Expr:
        return _call("x86.avx512.vpdpbusd.512", total, total, unpacked(codes, "int8"), unpacked(weights, "int8"))


class _DotProduct(CodeProducts):
    codes = "int8"

    def multiply_add(self, codes: Expr, weights: Expr, total: Expr) -> Expr:
        return _call("aarch64.neon.sdot", total, total, unpacked(weights, "int8"), unpacked(codes, "int8"))


class _Widening(CodeProducts):
    """Two products of bytes fit int16, since no weight is -128. Each half of a vector holds half of every word."""

    codes = "int8"

    @property
    def spare_registers(self) -> int:
        return self.isa.registers // 2

    def arranged(self, weights: Array) -> Array:
        return np.ascontiguousarray(weights.view("<i2").reshape(-1, 4, 2).transpose(0, 2, 1)).ravel().view("<i4")

    def multiply_add(self, codes: Expr, weights: Expr, total: Expr) -> Expr:
        pairs, both = let(unpacked(codes, "int16")), let(unpacked(weights, "int8"))
        first, second = (
            convert(tirx.reinterpret("int8x8", tirx.Shuffle([pairs], [half] * 4)), "int16")
            * convert(tirx.Shuffle([both], list(range(8 * half, 8 * half + 8))), "int16")
            for half in range(2)
        )
        if self.isa.abi is ARMHF:
            return _call("arm.neon.vpadals", total, total, first + second)
        return total + _call("aarch64.neon.saddlp", total, first + second)


def code_products(isa: Isa) -> CodeProducts:
    flags = {feature.flag for feature in isa.features}
    if isa.is_arm:
        return _DotProduct(isa) if "asimddp" in flags else _Widening(isa)
    return _Vnni(isa) if "avx512_vnni" in flags else CodeProducts(isa)
