"""Lowers all of one side's partitions, and plans its memory."""

from collections.abc import Sequence

from gcodec.compiler.ir import Node
from gcodec.compiler.native.gpu.lower import GpuLowering
from gcodec.compiler.native.lower import Lowering
from gcodec.compiler.native.memory import ALIGNMENT, Block, Weights, place_in_arena
from gcodec.compiler.native.program import PlanCode, Program, Step
from gcodec.compiler.plans import Plan
from gcodec.runtime.errors import GcodecError
from gcodec.targets.target import Target


def lower_side(plans: Sequence[Plan], side: str, target: Target) -> Program:
    weights = Weights()
    program = Program(side, target, [_lower_plan(plan, side, target, weights) for plan in plans], weights)
    working = program.arena_bytes + program.gpu_bytes
    needed = len(weights.content) + working + max(code.carry_bytes for code in program.plans)
    if needed > target.isa.abi.address_limit:
        raise GcodecError(
            f"the {side} would need {needed >> 20:,} MiB at the input's bounds, past the limit of "
            f"{target.isa.abi.address_limit >> 20:,} MiB for {target.name}; lower input.nodes or the widths"
        )
    return program


def _lower_plan(plan: Plan, side: str, target: Target, weights: Weights) -> PlanCode:
    carry: dict[Node, Block] = {}
    lowering = GpuLowering if target.gpu else Lowering
    steps = {part.index: lowering(plan, part, target, weights, carry).run() for part in plan.fused if part.side == side}
    carry_bytes = ALIGNMENT  # the glue's header
    for block in carry.values():
        block.offset, carry_bytes = carry_bytes, carry_bytes + block.size
    sizes = (max((_place(part, region) for part in steps.values()), default=0) for region in ("arena", "gpu"))
    return PlanCode(plan, steps, carry_bytes, *sizes)


def _place(steps: Sequence[Step], region: str) -> int:
    return place_in_arena([[x for x in step.operands if isinstance(x, Block) and x.region == region] for step in steps])
