"""One side's work as kernel calls on planned memory."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal

from gcodec.compiler.native.kernels.base import Kernel, Work
from gcodec.compiler.native.memory import Block, Weights
from gcodec.compiler.ops import Type
from gcodec.compiler.plans import Plan
from gcodec.targets.target import Target


class Given(Enum):
    """Parts of the caller's sample, by their place in the glue's `frame`."""

    X = "at->x"
    X_TYPE = "&at->x_type"
    EDGE_INDEX = "at->edge_index"


@dataclass(frozen=True)
class PayloadField:
    direction: Literal["sent", "received"]
    index: int


Operand = Block | Given | PayloadField


@dataclass(frozen=True)
class Extent:
    """Bytes that grow with the sample, and those of a neighbour table's int32 indices."""

    fixed: int = 0
    per_node: int = 0
    per_edge: int = 0
    table: Type | None = None


@dataclass(frozen=True)
class Transfer:
    """Operands: a block on the GPU, and one on the CPU."""

    is_upload: bool
    extent: Extent
    multiply_adds = Work()


@dataclass(frozen=True)
class Step:
    name: str
    kernel: Kernel | Transfer
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class PlanCode:
    plan: Plan
    steps: dict[int, list[Step]]  # by partition, for those that run on this side
    carry_bytes: int
    arena_bytes: int
    gpu_bytes: int


@dataclass(frozen=True)
class Program:
    side: str
    target: Target
    plans: list[PlanCode]
    weights: Weights

    @property
    def steps(self) -> list[Step]:
        return [step for code in self.plans for steps in code.steps.values() for step in steps]

    @property
    def arena_bytes(self) -> int:
        return max(code.arena_bytes for code in self.plans)

    @property
    def gpu_bytes(self) -> int:
        return max(code.gpu_bytes for code in self.plans)

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(step.kernel for step in self.steps if isinstance(step.kernel, Kernel)))
