"""Takes kernels' scripts through one of TVM's code generators."""

from collections.abc import Sequence

import tvm
from tvm import s_tir, tirx

from gcodec.compiler.native.kernels.base import Function


def generate_code(functions: Sequence[Function], target: tvm.target.Target) -> tvm.runtime.Module:
    module = tvm.IRModule({function.symbol: function.script.with_attr("target", target) for function in functions})
    # TVM's simplifier is left out: it is slow, and it reorders float arithmetic.
    for lowering in (s_tir.transform.LowerOpaqueBlock(), tirx.transform.FlattenBuffer(), tirx.transform.LowerIntrin()):
        module = lowering(module)
    return tvm.get_global_func(f"target.build.{target.kind.name}")(module, target)
