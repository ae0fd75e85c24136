"""Sorting networks on vectors of integers. Each lane is sorted on its own, with no branch."""

from collections.abc import Iterable, Iterator, Sequence

from gcodec.compiler.native.kernels.script import Expr, greatest, least, let

Pair = tuple[int, int]


def sorting_pairs(size: int) -> Iterator[Pair]:
    """Batcher's odd-even merge sort."""
    run = 1
    while run < size:
        gap = run
        while gap:
            for start in range(gap % run, size - gap, 2 * gap):
                pairs = ((low, low + gap) for low in range(start, min(start + gap, size - gap)))
                yield from (pair for pair in pairs if pair[0] // (2 * run) == pair[1] // (2 * run))
            gap //= 2
        run *= 2


def bitonic_pairs(size: int) -> list[Pair]:
    """Sorts values that rise and then fall. Half is finished before the other half is begun, to stay in registers."""

    def halve(start: int, gap: int) -> Iterator[Pair]:
        if gap:
            yield from ((low, low + gap) for low in range(max(start, 0), start + gap))
            yield from halve(start, gap // 2)
            yield from halve(start + gap, gap // 2)

    whole = 1 << (size - 1).bit_length()
    return list(halve(size - whole, whole // 2))  # as if the places before 0 held minus infinity


def exchanged(values: Sequence[Expr], pairs: Iterable[Pair]) -> list[Expr]:
    values = list(values)
    for low, high in pairs:
        values[low], values[high] = let(least(values[low], values[high])), let(greatest(values[low], values[high]))
    return values


def merged(kept: Sequence[Expr], new: Sequence[Expr]) -> list[Expr]:
    """The least `len(kept)` of all the values, in order, where `kept` is in order already."""
    values = list(kept)
    for rank, value in enumerate(exchanged(new, sorting_pairs(len(new)))[: len(kept)]):
        values[-1 - rank] = let(least(values[-1 - rank], value))
    return exchanged(values, bitonic_pairs(len(kept)))
