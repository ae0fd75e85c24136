"""Runs several kernels on one block of rows before the next, so that what passes between them stays in the cache."""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from gcodec.compiler.native.kernels.base import Frame, Kernel, Work
from gcodec.compiler.native.kernels.script import Expr, Memory, loop
from gcodec.runtime.status import Status


@dataclass(frozen=True)
class Chain(Kernel):
    """`wiring` numbers each member's operands, and gives a shared one the same number.

    Those in `inner`, as (number, bytes a row), are held for only one block. The rest are the chain's own operands.
    """

    members: tuple[Kernel, ...]
    wiring: tuple[tuple[int, ...], ...]
    inner: tuple[tuple[int, int], ...]
    rows: int

    @property
    def task_rows(self) -> int:
        return self.rows

    @property
    def multiply_adds(self) -> Work:
        return reduce(add, (member.multiply_adds for member in self.members))

    @property
    def cycles(self) -> Work:
        return reduce(add, (member.cycles for member in self.members))

    def emit(self, frame: Frame) -> None:
        made: dict[int, Memory] = {}
        for member, numbers in zip(self.members, self.wiring, strict=True):
            with loop(0, member.task_columns) as column:
                member.emit(_MemberFrame(self, frame, numbers, made, frame.task * member.task_columns + column))


class _MemberFrame(Frame):
    def __init__(
        self, chain: Chain, outer: Frame, numbers: tuple[int, ...], made: dict[int, Memory], task: Expr
    ) -> None:
        self.nodes, self.edges, self.task = outer.nodes, outer.edges, task
        self._chain, self._outer, self._numbers, self._made = chain, outer, iter(numbers), made

    def operand(self, dtype: str = "float32") -> Memory:
        number, rows = next(self._numbers), self._chain.rows
        row = dict(self._chain.inner).get(number, 0) // np.dtype(dtype).itemsize
        if number not in self._made:
            self._made[number] = self._outer.scratch(rows * row, dtype) if row else self._outer.operand(dtype)
        return self._made[number].starting_at(self._outer.task * (rows * row) if row else 0)

    def scratch(self, count: int, dtype: str = "float32") -> Memory:
        return self._outer.scratch(count, dtype)

    def block(self, rows: int, index: Expr | None = None) -> tuple[Expr, Expr]:
        return self._outer.block(self._chain.rows)

    def fail_if(self, condition: Expr, status: Status) -> None:
        self._outer.fail_if(condition, status)
