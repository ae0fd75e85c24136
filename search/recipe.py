"""The settings of a training run."""

from typing import Any, Literal

from pydantic import Field

from gcodec.runtime.errors import GcodecError
from gcodec.targets.schema import Strict, validate


class Recipe(Strict):
    epochs: int = Field(ge=1, le=100_000)
    batch_size: int = Field(default=32, ge=1, le=1 << 16)
    learning_rate: float = Field(default=3e-3, gt=0, le=10)
    weight_decay: float = Field(default=0.05, ge=0, le=10)
    dropout: float = Field(ge=0, lt=1)
    label_smoothing: float = Field(ge=0, lt=1)
    validation: float = Field(ge=0, le=0.5)
    augment: bool = True
    thin_to: int | None = Field(default=None, ge=1)
    seed: int = Field(default=0, ge=0, le=2**32 - 1)
    vectors: str | None = None
    vocabulary: int = Field(default=50_000, ge=1, le=1 << 22)
    vector_bits: Literal[8, 32] = 8
    freeze_vectors: bool = False
    fine_tune: bool = False


_DEFAULTS: dict[str, dict[str, Any]] = {
    "points": {"epochs": 60, "dropout": 0.4, "label_smoothing": 0.2, "validation": 0.05},
    "graph": {"epochs": 100, "dropout": 0.1, "label_smoothing": 0.1, "validation": 0.1},
    "text": {"epochs": 12, "dropout": 0.4, "label_smoothing": 0.1, "validation": 0.1},
}


def make_recipe(kind: str, settings: dict[str, Any]) -> Recipe:
    """A setting that is missing or `None` takes the default for this kind of input."""
    try:
        return validate(Recipe, _DEFAULTS[kind] | {key: value for key, value in settings.items() if value is not None})
    except GcodecError as error:
        raise GcodecError(f"the setting {error}") from None
