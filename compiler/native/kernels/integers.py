"""Products of small integers, packed in int32 words. Each adds a word's products to its lane, exactly."""

from tvm import tirx

from gcodec.compiler.native.kernels.script import Expr, lanes_of, vector
from gcodec.targets.isa import Isa

_PAIR_PRODUCTS = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def unpacked(words: Expr, dtype: str) -> Expr:
    return tirx.reinterpret(vector(dtype, lanes_of(words) * (2 if dtype == "int16" else 4)), words)


def packed(values: Expr, per_word: int) -> Expr:
    return tirx.reinterpret(vector("int32", lanes_of(values) // per_word), values)


def add_pair_products(isa: Isa, a: Expr, b: Expr, total: Expr) -> Expr:
    """Of two int16 a word, on x86. With VNNI, LLVM makes the two instructions one."""
    name = f"llvm.x86.{_PAIR_PRODUCTS[isa.lanes]}"
    return total + tirx.call_llvm_pure_intrin(
        vector("int32", isa.lanes), name, unpacked(a, "int16"), unpacked(b, "int16")
    )
