"""Machine code for CPUs and GPUs, and the only part of gcodec that imports TVM."""

import os

# Where torch is installed, importing TVM would otherwise try to build a torch extension with the system's compiler.
os.environ.setdefault("TVM_FFI_DISABLE_TORCH_C_DLPACK", "1")
