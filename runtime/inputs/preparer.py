"""The one way from anything raw to a model's sample."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gcodec.runtime.arrays import checked_sample, parts_of
from gcodec.runtime.errors import InputError
from gcodec.runtime.inputs.cloud import Cloud, cloud_of_array
from gcodec.runtime.inputs.points import prepare_cloud
from gcodec.runtime.inputs.words import WordTable
from gcodec.runtime.manifest import ModelInfo
from gcodec.runtime.sample import Sample

if TYPE_CHECKING:
    from numpy.typing import NDArray


def opened(raw: Any, model: ModelInfo) -> Any:
    """A file's content, and anything else as it is."""
    if not isinstance(raw, Path):
        return raw
    from gcodec.runtime.inputs.files import read_file  # with every format, which a sensor's program never needs

    return read_file(raw, model)


class Preparer:
    """`words` is a text model's stored table."""

    def __init__(self, model: ModelInfo, words: bytes | None = None) -> None:
        self._model, self._words = model, words

    @cached_property
    def _table(self) -> WordTable:
        if self._words is None:
            raise InputError("this model does not read text; give a file as a Path, or train a model on sentences")
        return WordTable(self._words)

    def __call__(self, raw: Any, up: str | None = None, is_frame: bool = True) -> tuple[Sample, NDArray[Any] | None]:
        """The sample of a file, a sentence, a graph or a frame. For a cloud, also the rows that were kept."""
        model = self._model
        raw = opened(raw, model)
        if isinstance(raw, str):
            return checked_sample(model, *self._table.graph(raw, model.window or 0)), None
        if model.kind == "graph":
            return checked_sample(model, *parts_of(model, raw)), None
        x, rows = (
            prepare_cloud(raw, model, up)
            if isinstance(raw, Cloud)
            else prepare_cloud(cloud_of_array(raw), model, up, is_frame)
        )
        return Sample(x), rows
