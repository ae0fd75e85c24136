"""Machine code for CPUs and GPUs, and the only part of gcodec that imports TVM."""

import os
import sys
from importlib import import_module

# Where torch is installed, importing TVM would otherwise try to build a torch extension with the system's compiler.
os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")

# TVM also imports torch if it can, which takes longer and more memory than most compiles.
if "torch" not in sys.modules:
    sys.modules.update({"torch": None})  # type: ignore[dict-item]
    try:
        import_module("tvm")
    finally:
        del sys.modules["torch"]
