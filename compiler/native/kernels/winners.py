"""The largest of each group of rows and the row that gave it, and that choice's gradient. Training uses these."""

from dataclasses import dataclass

from gcodec.compiler.native.kernels.base import Frame, Kernel, Work
from gcodec.compiler.native.kernels.script import Register, let, loop, select, spans, splat

# Each comparison waits for the one before, so several vectors go side by side.
_VECTORS = 4


@dataclass(frozen=True)
class Winners(Kernel):
    """Operands, none padded: the features, `[nodes, degree]` rows of them, the maxima, and the winning rows."""

    width: int
    degree: int

    @property
    def cycles(self) -> Work:
        return Work()

    def emit(self, frame: Frame) -> None:
        x, table, maxima, winners = (frame.operand(dtype) for dtype in ("float32", "int32") * 2)
        with loop(0, frame.nodes) as node:
            for start, columns in spans(self.width, _VECTORS * self.lanes):
                lanes = min(columns, self.lanes)
                offsets = [start + offset for offset in range(0, columns, lanes)]
                first = let(table.load(node * self.degree))
                best = [Register(x.load(first * self.width + offset, lanes)) for offset in offsets]
                rows = [Register(splat(first, lanes)) for _ in offsets]
                with loop(1, self.degree) as slot:
                    source = let(table.load(node * self.degree + slot))
                    for offset, largest, row in zip(offsets, best, rows, strict=True):
                        value = let(x.load(source * self.width + offset, lanes))
                        row.value = select(value > largest.value, splat(source, lanes), row.value)
                        largest.value = self.larger(largest.value, value)
                for offset, largest, row in zip(offsets, best, rows, strict=True):
                    maxima.store(node * self.width + offset, largest.value)
                    winners.store(node * self.width + offset, row.value)


@dataclass(frozen=True)
class CreditWinners(Kernel):
    """Operands: the gradient of the maxima, the winning rows, and the features' gradient, which it adds to."""

    width: int

    @property
    def cycles(self) -> Work:
        return Work()

    def emit(self, frame: Frame) -> None:
        gradient, winners, output = frame.operand(), frame.operand("int32"), frame.operand()
        with loop(0, frame.nodes) as node, loop(0, self.width) as column:
            place = let(winners.load(node * self.width + column) * self.width + column)
            output.store(place, output.load(place) + gradient.load(node * self.width + column))
