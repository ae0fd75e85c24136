"""The NVIDIA GPU architectures that a target can name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """A driver compiles PTX for its GPU, so a bundle also runs on any newer one."""

    capability: int  # ten times the major number, and the minor
    newest_ptx: tuple[int, int]  # that the oldest driver to be supported loads
    block_registers: int = 65536

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"


_CUDA_10_2, _CUDA_11_4 = (6, 5), (7, 4)

GPUS = {
    gpu.name: gpu
    for gpu in (
        *(Gpu(capability, _CUDA_10_2, 32768) for capability in (53, 62)),
        *(Gpu(capability, _CUDA_10_2) for capability in (50, 60, 61, 70, 72, 75)),
        *(Gpu(capability, _CUDA_11_4) for capability in (80, 86, 87)),
    )
}
