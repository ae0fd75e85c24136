"""Turns GPU kernels into one PTX module with no CUDA toolkit. All that is particular to NVIDIA is here."""

import re
from collections.abc import Mapping
from typing import Any

import tvm
import tvm.support.nvcc  # registers the callback that is replaced below
import tvm_ffi
from tvm import tirx

from gcodec.compiler.native.gpu.base import THREADS, GpuKernel
from gcodec.compiler.native.kernels.base import Function
from gcodec.compiler.native.kernels.script import intrinsic
from gcodec.compiler.native.scripts import generate_code
from gcodec.targets.gpu import Gpu

# TVM would call on libdevice, which comes with the toolkit, and its barrier lacks an argument that LLVM now needs.
_LOWERINGS: dict[str, Any] = {
    "tirx.fma": lambda call: intrinsic("fma", *call.args),
    "tirx.sqrt": lambda call: intrinsic("sqrt", *call.args),
    "tirx.popcount": lambda call: intrinsic("ctpop", *call.args),
    "tirx.tvm_storage_sync": lambda _: tirx.call_llvm_intrin("void", "llvm.nvvm.barrier.cta.sync.aligned.all", 0),
}
for _operation, _lowering in _LOWERINGS.items():
    tvm.ir.register_op_attr(_operation, "nvptx.FLowerIntrinsic", _lowering, level=99)
tvm_ffi.register_global_func("tvm_callback_libdevice_path", lambda _: "", override=True)

_FUNCTION = re.compile(r"^\.(visible|weak) \.func\s+(?:\([^)]*\) )?(\w+)(\([^)]*\))\n(\{\n.*?^\}\n)", re.M | re.S)
_UNQUALIFIED = r"\b{}(?=(\.v[24])?\.[bfsu]\d)"


def ptx_module(functions: Mapping[GpuKernel, Function], gpu: Gpu) -> str:
    target = tvm.target.Target({"kind": "nvptx", "mcpu": gpu.name})
    text: str = generate_code(list(functions.values()), target).inspect_source("ptx")
    kernels = {function.symbol: kernel for kernel, function in functions.items()}

    def as_entry(match: re.Match[str]) -> str:
        """LLVM ignores TVM's mark on a kernel, so it writes a device function that does not know where memory is."""
        linkage, name, parameters, body = match.groups()
        if linkage == "weak":  # helpers for fp16, which nothing calls
            return ""
        # With no address converted from another space, every generic one is global.
        assert not re.search(r"\bcvta\.|\.local\b|\bcall\b", body), name
        body = re.sub(_UNQUALIFIED.format("ld"), "ld.global" + ".nc" * (not kernels[name].reads_its_writes), body)
        body = re.sub(_UNQUALIFIED.format("st"), "st.global", body)
        pragma = '.pragma "nounroll";\n' * (not kernels[name].may_unroll)
        # Without `minnctapersm`, ptxas would spill to fit more blocks on a multiprocessor.
        return f".visible .entry {name}{parameters}\n.maxntid {THREADS}, 1, 1\n.minnctapersm 1\n{pragma}{body}"

    text = re.sub(r"[ \t]*//.*", "", _FUNCTION.sub(as_entry, text)).replace(".visible .shared", ".shared")
    version = tuple(map(int, re.findall(r"\.version (\d+)\.(\d+)", text)[0]))
    assert version <= gpu.newest_ptx, f"PTX {version} is too new for {gpu.name}"
    return text
