"""Runs a trained architecture's PyG module as a bundle's `stream` runs its machine code."""

from collections.abc import Iterable, Iterator

import torch

from gcodec.compiler.ops import Array
from gcodec.compiler.source import Source
from gcodec.runtime.errors import GcodecError, InputError
from gcodec.runtime.sample import Sample
from gcodec.search.hoisted import HoistedModel
from gcodec.search.model import GnnModel


def torch_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise GcodecError(f"the device must be auto, cpu or cuda, not {name!r}")
    if name == "cuda" and not torch.cuda.is_available():
        raise GcodecError("torch finds no CUDA GPU here; use --device cpu")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


class TorchRunner:
    def __init__(self, source: Source, device: str, hoisted: bool = False) -> None:
        self._device, self._model = torch_device(device), (HoistedModel if hoisted else GnnModel)(source.architecture)
        self._model.load_weights(source.weights)
        self._model.to(self._device).eval()

    def __call__(self, samples: Iterable[Sample | GcodecError]) -> Iterator[Array | GcodecError]:
        return (sample if isinstance(sample, GcodecError) else self._run(sample) for sample in samples)

    @torch.no_grad()
    def _run(self, sample: Sample) -> Array | GcodecError:
        output = self._model(*(None if array is None else torch.tensor(array, device=self._device) for array in sample))
        return output.cpu().numpy() if output.isfinite().all() else InputError("a value overflowed inside the model")
