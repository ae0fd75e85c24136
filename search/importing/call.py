"""One call of a torch function, as a rule sees it.

A trace has a prime number of nodes that divides no width, so the axis of a tensor's rows is the one that it divides.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gcodec.compiler import ops
from gcodec.compiler.ir import Node
from gcodec.compiler.ops import Array, Kind
from gcodec.search.importing.values import Nodes, Stacked, Unsupported, Value


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    name: str
    result: Any
    value: Callable[[Any], Value | None]  # `None` for what does not depend on the input
    nodes: Nodes
    node_count: int

    def features(self, tensor: Any) -> Node:
        value = self.value(tensor)
        if isinstance(value, Stacked):
            raise Unsupported(f"calls {self.name} on a stack, which can only be reduced over its new axis")
        if not isinstance(value, Node):
            raise Unsupported(f"calls {self.name} on {'edge indices or weights' if value else 'a constant tensor'}")
        return value

    def rows_axis(self, tensor: Tensor) -> int | None:
        return next((axis for axis, size in enumerate(tensor.shape) if size % self.node_count == 0), None)

    def is_rows(self, tensor: Tensor, dim: Any) -> bool:
        return isinstance(dim, int) and dim % max(tensor.dim(), 1) == self.rows_axis(tensor)

    def matrix(self, tensor: Tensor) -> Tensor:
        """As `[rows, width]`."""
        axis = self.rows_axis(tensor)
        return tensor.reshape(1, -1) if axis is None else tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)

    def channels(self, tensor: Tensor, dim: Any) -> Node:
        """The features, of which `dim` must hold all the channels."""
        x = self.features(tensor)
        if not isinstance(dim, int) or tensor.shape[dim] != x.type.width:
            raise Unsupported(f"calls {self.name} across the nodes, or along another axis than the channels")
        return x

    def fixed(self, given: Any, otherwise: float = 0, width: int = 1) -> Array:
        """A weight. `None` stands for `width` times `otherwise`."""
        if self.value(given):
            raise Unsupported(f"calls {self.name} with a weight or factor that is computed from the input")
        if given is None:
            return np.full(width, float(otherwise))
        return np.asarray(torch.as_tensor(given, dtype=torch.float64).detach().cpu().numpy().copy())

    def per_channel(self, given: Any) -> Array:
        """A constant that is broadcast to the result."""
        rows = self.matrix(torch.from_numpy(self.fixed(given)).expand(self.result.shape))
        if not torch.equal(rows, rows[:1].expand_as(rows)):
            raise Unsupported(f"calls {self.name} with a constant that differs from node to node")
        return rows[0].numpy().copy()

    def scaled(self, x: Node, weight: Array | float, bias: Array | float = 0) -> Node:
        zeros = np.zeros(x.type.width)
        if max(np.size(weight), np.size(bias)) > len(zeros):
            raise Unsupported(f"broadcasts one channel to many in {self.name}")
        return self.nodes(ops.Scale(weight + zeros, bias + zeros), x)

    def alike(self, values: list[Node]) -> list[Node]:
        """With each pooled vector repeated, if the others have a row for each node."""
        if all(x.type.kind is not Kind.NODE for x in values):
            return values
        return [self.nodes(ops.Repeat(), x) if x.type.kind is Kind.POOLED else x for x in values]
