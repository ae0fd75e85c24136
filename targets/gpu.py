"""The NVIDIA GPU architectures that a target can name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    """A driver compiles PTX for its GPU, so a bundle also runs on any newer one."""

    capability: int  # ten times the major number, and the minor
    newest_ptx: tuple[int, int]  # that the oldest driver to be supported loads
    multiprocessors: int  # that products are cut up to fill: as on the machine that the architecture usually means
    block_registers: int = 65536

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"


_CUDA_10_2, _CUDA_11_4 = (6, 5), (7, 4)
_LARGE_CARD = 128

GPUS = {
    gpu.name: gpu
    for gpu in (
        *(Gpu(capability, _CUDA_10_2, count, 32768) for capability, count in ((53, 1), (62, 2))),
        *(Gpu(capability, _CUDA_10_2, count) for capability, count in ((50, 5), (61, 10), (72, 8))),
        *(Gpu(capability, _CUDA_10_2, _LARGE_CARD) for capability in (60, 70, 75)),
        *(Gpu(capability, _CUDA_11_4, _LARGE_CARD) for capability in (80, 86)),
        Gpu(87, _CUDA_11_4, 16),
    )
}
