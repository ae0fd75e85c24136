"""Checks an input for the models in use, and then fits it to the one that is chosen."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any, Union

from gcodec.runtime.arrays import checked_sample, parts_of
from gcodec.runtime.errors import InputError
from gcodec.runtime.inputs.points import kept_rows
from gcodec.runtime.inputs.preparer import Preparer, opened
from gcodec.runtime.manifest import ModelInfo, Side
from gcodec.runtime.sample import Sample

if TYPE_CHECKING:
    from numpy.typing import NDArray

# A sentence stays one until its model is chosen, where models have their own word tables.
Given = Union[Sample, str]


class Fitter:
    """An `info` is that of one of the side's models, or else bounds them all."""

    def __init__(self, side: Side) -> None:
        words = {name: side.read(name) for name in {plan.words for plan in side.plans} if name}
        self._preparers = {id(x.model): Preparer(x.model, words.get(x.words or "")) for x in side.plans}
        self._is_one_table = len({(plan.words, plan.model.window) for plan in side.plans}) == 1
        self._words = words.get(side.plans[0].words or "")

    def prepared(self, info: ModelInfo, raw: Any, up: str | None = None) -> tuple[Given, NDArray[Any] | None]:
        preparer = self._preparer(info)
        if preparer:
            return preparer(raw, up)
        return self.checked(info, opened(raw, info)), None

    def checked(self, info: ModelInfo, given: Any) -> Given:
        if info.window:
            preparer = self._preparer(info)
            if isinstance(given, str):
                return preparer(given)[0] if preparer else given
            if not preparer:
                raise InputError("this zoo's models have their own word tables; give a sentence, or choose one model")
        return checked_sample(info, *parts_of(info, given))

    def fitted(self, model: ModelInfo, given: Given) -> Sample:
        """A cloud is thinned to the model's bound. A graph that is past it raises."""
        if isinstance(given, str):
            return self._preparers[id(model)](given)[0]
        x, edge_index = given
        if edge_index is None and model.kind == "points":
            return given if len(x) <= model.nodes else Sample(x.take(kept_rows(len(x), model.nodes), axis=0))
        is_within = edge_index is not None and len(x) <= model.nodes and edge_index.shape[1] <= model.edges
        return given if is_within else checked_sample(model, x, edge_index)

    def open_tables(self) -> None:
        """Now, rather than in the first request after a switch."""
        if not self._is_one_table:
            for preparer in self._preparers.values():
                with suppress(InputError):
                    preparer("")

    def _preparer(self, info: ModelInfo) -> Preparer | None:
        if id(info) not in self._preparers and self._is_one_table:
            self._preparers[id(info)] = Preparer(info, self._words)  # which keeps `info`, and so its id
        return self._preparers.get(id(info))
