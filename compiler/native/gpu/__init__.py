"""The GPU back end: kernels in target-neutral TIR, their lowering, and their PTX."""
