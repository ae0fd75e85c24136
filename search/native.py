"""Neighbours and maxima for training: on a CPU by the compiler's own kernels, since torch's are slow there.

Those are imported when they are first needed, so training on a GPU needs no TVM.
"""

from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional

from gcodec.compiler import limits
from gcodec.compiler.ops import Kind, Type
from gcodec.search.neighbours import nearest, nearest_roughly
from gcodec.targets.target import find_target

if TYPE_CHECKING:
    from gcodec.compiler.native.direct import DirectKernel

_HOST = find_target("host")


@cache
def _knn(width: int, table: Type) -> DirectKernel:
    from gcodec.compiler.native.direct import DirectKernel
    from gcodec.compiler.native.kernels.knn import Knn

    return DirectKernel(Knn(_HOST, width, table, filtered=False))


@cache
def _winners(width: int, degree: int | None = None) -> DirectKernel:
    """With no degree, the kernel for the gradient."""
    from gcodec.compiler.native.direct import DirectKernel
    from gcodec.compiler.native.kernels.winners import CreditWinners, Winners

    return DirectKernel(CreditWinners(_HOST, width) if degree is None else Winners(_HOST, width, degree))


def _is_native(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and x.numel() <= limits.VALUE_ELEMENTS


def nearest_table(clouds: Tensor, k: int, loop: bool) -> Tensor:
    """`[graphs, nodes, degree]` places, each within its own cloud."""
    graphs, nodes, width = clouds.shape
    table = Type(Kind.TABLE, k, excluded=int(not loop))
    if not clouds.is_cpu:
        return nearest_roughly(clouds.detach(), k, loop).int()
    if not _is_native(clouds) or table.degree(nodes) < k:
        return nearest(clouds.detach(), k, loop).int()
    kernel = _knn(width, table)
    padded = functional.pad(clouds.detach(), (0, -width % _HOST.isa.lanes)).contiguous()
    places = torch.empty(graphs, nodes, k, dtype=torch.int32)
    for cloud, found in zip(padded, places, strict=True):
        kernel(nodes, cloud.data_ptr(), found.data_ptr())
    return places


def largest_rows(x: Tensor, table: Tensor) -> Tensor:
    """`x[table].amax(1)`, for an int32 table, without a row for each of its entries."""
    if not _is_native(x):
        return functional.embedding_bag(table, x, mode="max")
    return _LargestRows.apply(x, table)  # type: ignore[no-any-return]


class _LargestRows(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, table: Tensor) -> Tensor:
        x, table, (groups, degree) = x.contiguous(), table.contiguous(), table.shape
        maxima, winners = x.new_empty(groups, x.shape[1]), table.new_empty(groups, x.shape[1])
        kernel = _winners(x.shape[1], degree)
        kernel(groups, *(tensor.data_ptr() for tensor in (x, table, maxima, winners)))
        context.save_for_backward(winners)
        context.shape = x.shape
        return maxima

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (winners,), gradient = context.saved_tensors, gradient.contiguous()
        result = gradient.new_zeros(context.shape)
        kernel = _winners(winners.shape[1])
        kernel(len(winners), gradient.data_ptr(), winners.data_ptr(), result.data_ptr())
        return result, None
