"""Runs GPU bundles on the CPU: the real glue calls a double of the driver, which runs the same kernels on PoCL."""

import ctypes
import os
import re
import subprocess
import tempfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import tvm

from gcodec.compiler.native import build
from gcodec.compiler.native.gpu.ptx import ptx_module
from gcodec.compiler.native.scripts import generate_code
from support import needs
from support.ptx_twin import translate

DRIVER = "GCODEC_CUDA_DRIVER"
_folder = cache(tempfile.TemporaryDirectory)


def toolkit_file(package, name):
    return Path(distribution(f"nvidia-cuda-{package}-cu12").locate_file(f"nvidia/cuda_{package}/{name}"))


class Double:
    """Its attributes are the C file's variables."""

    def __init__(self, *defined):
        needs.need(Path("/etc/OpenCL/vendors/pocl.icd").exists(), "pocl-opencl-icd is not installed")
        needs.need(Path("/usr/include/CL/cl.h").exists(), "ocl-icd-opencl-dev is not installed")
        path = Path(_folder().name, f"driver{''.join(defined)}.so")
        options = (
            "-shared",
            "-fPIC",
            "-Wall",
            "-Werror",
            f"-I{toolkit_file('runtime', 'include')}",
            *(f"-D{x}" for x in defined),
        )
        subprocess.run(
            [needs.program("gcc"), *options, Path(__file__).with_name("driver.c"), "-lOpenCL", "-o", path], check=True
        )
        vars(self).update(path=str(path), library=ctypes.CDLL(str(path)))

    def __getattr__(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def __setattr__(self, name, value):
        ctypes.c_int.in_dll(self.library, name).value = value


def with_opencl(functions, gpu):
    """The PTX, and in a comment TVM's OpenCL for the same kernels."""
    source = generate_code(list(functions.values()), tvm.target.Target("opencl")).inspect_source()
    source = re.sub(r"\b(float4|int4)\(", r"(\1)(", source)  # TVM writes CUDA's spelling
    return f"{ptx_module(functions, gpu)}/*OPENCL{source}*/"


def with_translation(functions, gpu):
    ptx = ptx_module(functions, gpu)
    return f"{ptx}/*OPENCL{translate(ptx)}*/"


@cache
def driver():
    """From now on, GPU bundles that this process compiles carry an OpenCL twin, and it loads the double."""
    os.environ["POCL_WORK_GROUP_METHOD"] = "loops"  # PoCL 3's default miscompiles some loops that are written as jumps
    double = Double()
    build.ptx_module, os.environ[DRIVER] = with_opencl, double.path
    return double
