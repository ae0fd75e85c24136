"""Joins runs of steps into chains, for inputs whose values are too large for the cache."""

from collections import Counter
from collections.abc import Sequence

from gcodec.compiler.native.kernels.base import Kernel
from gcodec.compiler.native.kernels.chain import Chain
from gcodec.compiler.native.kernels.dense import Dense
from gcodec.compiler.native.kernels.pool import PoolBlocks
from gcodec.compiler.native.memory import Block
from gcodec.compiler.native.program import Operand, Step

# Below this, the cache holds whole values, and separate kernels share out their work more evenly.
LEAST_NODES = 10_000
_ROWS = 120


def chained(steps: Sequence[Step], nodes: int) -> list[Step]:
    if nodes < LEAST_NODES:
        return list(steps)
    runs: list[list[Step]] = []
    for step in reversed(steps):
        if runs and _may_lead(step, runs[0]):
            runs[0].insert(0, step)
        else:
            runs.insert(0, [step])
    uses = Counter(operand for step in steps for operand in step.operands)
    return [_chain(run, uses, nodes) if len(run) > 1 else run[0] for run in runs]


def _foreign(step: Step) -> list[Operand] | None:
    positions = step.kernel.foreign_operands if isinstance(step.kernel, Kernel) else None
    return None if positions is None else [step.operands[position] for position in positions]


def _pools(kernel: object) -> bool:
    return isinstance(kernel, Dense | PoolBlocks) and bool(kernel.statistics)


def _may_lead(step: Step, run: Sequence[Step]) -> bool:
    if _foreign(step) is None or _pools(step.kernel):
        return False
    return all(foreign is not None and step.operands[-1] not in foreign for foreign in map(_foreign, run))


def _chain(run: Sequence[Step], uses: Counter[Operand], nodes: int) -> Step:
    members = tuple(step.kernel for step in run if isinstance(step.kernel, Kernel))
    within = Counter(operand for step in run for operand in step.operands)
    made = (step.operands[-1] for step in run[:-1])
    inner = [x for x in made if isinstance(x, Block) and x.region == "arena" and within[x] == uses[x]]
    operands: list[Operand] = []

    def number(operand: Operand) -> int:
        """Only blocks are shared, since the sample is given once for each type that it may have."""
        if isinstance(operand, Block) and operand in operands:
            return operands.index(operand)
        operands.append(operand)
        return len(operands) - 1

    wiring = tuple(tuple(map(number, step.operands)) for step in run)
    # A pool's second half has been told how many rows are in a block.
    rows = members[-1].task_rows if _pools(members[-1]) else _ROWS
    kernel = Chain(members[0].target, members, wiring, tuple((number(x), x.size // nodes) for x in inner), rows)
    return Step(" + ".join(step.name for step in run), kernel, tuple(x for x in operands if x not in inner))
