"""Short names for the parts of TVMScript that the kernels use: loops, registers and vector arithmetic.

Python's own loops and conditions run while a kernel is generated, so `for` unrolls and `loop` does not.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

from tvm import tirx
from tvm.tirx.script import builder as T

Expr = Any
LONGEST_UNROLL = 40


def vector(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def dtype_of(value: Expr) -> str:
    return str(value.ty.dtype)


def lanes_of(value: Expr) -> int:
    return int(dtype_of(value).partition("x")[2] or 1)


def splat(value: Expr, lanes: int) -> Expr:
    if isinstance(value, int | float):
        value = tirx.const(value, "int32" if isinstance(value, int) else "float32")
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def splat_lane(value: Expr, lane: int) -> Expr:
    return tirx.Shuffle([value], [lane] * lanes_of(value))


def held_whole(value: Expr) -> Expr:
    """Stops LLVM from loading a vector's lanes one by one."""
    return let(bits(intrinsic("arithmetic.fence", bits(value, "float32")), dtype_of(value).partition("x")[0]))


def ramp(start: Expr, lanes: int, step: int = 1) -> Expr:
    return start if lanes == 1 else tirx.Ramp(start, step, lanes)


def convert(value: Expr, dtype: str) -> Expr:
    wanted = vector(dtype, lanes_of(value))
    return value if dtype_of(value) == wanted else tirx.Cast(wanted, value)


def bits(value: Expr, dtype: str) -> Expr:
    return tirx.reinterpret(vector(dtype, lanes_of(value)), value)


def let(value: Expr) -> Expr:
    """Evaluates `value` here, once. `T.Bind` would send it through TVM's analyser, which fails on vector masks."""
    if isinstance(value, int):
        return value
    if dtype_of(value).startswith("bool"):  # TVM stores a vector of them wrongly
        return differs(Register(convert(value, "int32")).value, 0)
    return Register(value).value


def select(condition: Expr, chosen: Expr, other: Expr) -> Expr:
    return tirx.Select(condition, chosen, other)


def least(a: Expr, b: Expr) -> Expr:
    return T.min(a, b)


def greatest(a: Expr, b: Expr) -> Expr:
    return T.max(a, b)


def both(a: Expr, b: Expr) -> Expr:
    return tirx.And(a, b)


def quotient(a: Expr, b: Expr) -> Expr:
    """For operands that are not negative, which spares floor division its corrections."""
    return tirx.truncdiv(a, b)


def remainder(a: Expr, b: Expr) -> Expr:
    return tirx.truncmod(a, b)


def intrinsic(name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(dtype_of(operands[0]), f"llvm.{name}", *operands)


def multiply_add(a: Expr, b: Expr, c: Expr) -> Expr:
    """Fused where the CPU can."""
    return intrinsic("fmuladd", a, b, c)


def trailing_zeros(value: Expr) -> Expr:
    return intrinsic("cttz", value, tirx.const(False, "bool"))


def any_lane(condition: Expr) -> Expr:
    lanes = lanes_of(condition)
    if lanes == 1:
        return condition
    return or_lanes(select(condition, splat(-1, lanes), splat(0, lanes))) < 0


def or_lanes(value: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.or", value)


def largest_lane(value: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.smax", value)


def rounded(value: Expr) -> Expr:
    """The nearest integer to a float below 2²², which adding 1.5 x 2²³ leaves in the low bits on every CPU."""
    lanes = lanes_of(value)
    return let(bits(value + splat(1.5 * 2**23, lanes), "int32") - splat(0x4B400000, lanes))


def sum_lanes(value: Expr) -> Expr:
    """Adds halves, in an order that does not depend on the values."""
    while (lanes := lanes_of(value)) > 1:
        value = let(value)
        value = tirx.Shuffle([value], list(range(lanes // 2))) + tirx.Shuffle([value], list(range(lanes // 2, lanes)))
    return value


def equal(a: Expr, b: Expr) -> Expr:
    return tirx.EQ(a, splat(b, lanes_of(a)) if isinstance(b, int) else b)


def differs(a: Expr, b: Expr) -> Expr:
    return tirx.NE(a, splat(b, lanes_of(a)) if isinstance(b, int) else b)


def loop(start: Expr, stop: Expr) -> AbstractContextManager[Expr]:
    """LLVM's own unrolling would only add compile time to loops that are tiled already."""
    return cast(AbstractContextManager[Expr], T.serial(start, stop, unroll=False))


def each(count: int, longest: int = LONGEST_UNROLL) -> Iterator[Expr]:
    """Iterates `range(count)`: unrolled when it is short, and as one loop when it is not."""
    if count <= longest:
        yield from range(count)
    else:
        with loop(0, count) as index:
            yield index


def repeat_while(condition: Expr) -> AbstractContextManager[None]:
    return cast(AbstractContextManager[None], T.While(condition))


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


def cases(condition: Expr) -> Iterator[bool]:
    """Generates the loop's body twice, for `True` and for `False`, and branches between them."""
    with T.If(condition):
        with T.Then():
            yield True
        with T.Else():
            yield False


def spans(width: int, lanes: int) -> Iterator[tuple[Expr, int]]:
    """Covers exactly `width` columns as (first column, lanes): whole vectors, then ever shorter ones."""
    for index in each(width // lanes, longest=4):
        yield index * lanes, lanes
    column, size = width - width % lanes, lanes
    while size := size // 2:
        if width & size:
            yield column, size
            column += size


class Register:
    """A variable of a kernel."""

    def __init__(self, initial: Expr) -> None:
        initial = splat(initial, 1)
        self._cell = T.alloc_buffer((1,), dtype_of(initial), scope="local", layout=None)
        self.value = initial

    @property
    def value(self) -> Expr:
        return tirx.BufferLoad(self._cell, [0])

    @value.setter
    def value(self, value: Expr) -> None:
        T.buffer_store(self._cell, splat(value, 1), [0])


class Memory:
    """A flat array that a kernel is given."""

    def __init__(self, dtype: str, pointer: Expr = None, start: Expr = 0) -> None:
        self.dtype, self._start = dtype, start
        self.pointer = T.handle(dtype) if pointer is None else pointer
        self._buffer = T.decl_buffer((2**31 - 1,), dtype, data=self.pointer, align=1, layout=None)

    def starting_at(self, start: Expr) -> Memory:
        """The same memory, with `start` as the index of its first element."""
        return Memory(self.dtype, self.pointer, start)

    def prefetch(self, index: Expr) -> None:
        reads, into_every_cache, is_data = (tirx.const(flag, "int32") for flag in (0, 3, 1))
        address = tirx.address_of(self.load(index))
        T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, reads, into_every_cache, is_data))

    def load(self, index: Expr, lanes: int = 1) -> Expr:
        return tirx.BufferLoad(self._buffer, [ramp(index - self._start, lanes)])

    def gather(self, indices: Expr) -> Expr:
        return tirx.BufferLoad(self._buffer, [let(indices - splat(self._start, lanes_of(indices)))])

    def store(self, index: Expr, value: Expr) -> None:
        value = splat(value, 1)
        T.buffer_store(self._buffer, value, [ramp(index - self._start, lanes_of(value))])


def tree(combine: Any, values: Sequence[Expr]) -> Expr:
    """Combines in pairs, which keeps the chain of dependent instructions short."""
    if len(values) == 1:
        return values[0]
    return combine(tree(combine, values[: len(values) // 2]), tree(combine, values[len(values) // 2 :]))
