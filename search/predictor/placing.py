"""Chooses a model's cuts for `compile`, with a lossy codec only where the user's own data shows that it is harmless."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gcodec.compiler.arch import Codec
from gcodec.compiler.costs.mapping import Mapped, Objective, score
from gcodec.compiler.plans import make_plans
from gcodec.compiler.source import Source
from gcodec.runtime.cost import Conditions
from gcodec.runtime.errors import GcodecError
from gcodec.search.predictor.ranking import Ranker
from gcodec.targets.schema import quoted, suggestion
from gcodec.targets.target import find_target

_LOSSY: tuple[Codec, ...] = ("fp16", "int8")


@dataclass(frozen=True)
class Lossy:
    """The codecs that the user allows, if they lose at most this share of the samples in `data`."""

    codecs: tuple[Codec, ...]
    data: Path
    most_loss: float

    @classmethod
    def parse(cls, names: str, data: Path, most_loss: float) -> Lossy:
        given = [name.strip().lower() for name in names.split(",")]
        for name in set(given).difference(_LOSSY):
            raise GcodecError(f"--allow-codecs: unknown value {quoted(name)}; {suggestion(name, _LOSSY)}")
        if not data.exists():
            raise GcodecError(f"--data: there is no {data}")
        return cls(tuple(codec for codec in _LOSSY if codec in given), data, most_loss)


def place(
    source: Source,
    ranker: Ranker,
    conditions: Conditions,
    objective: Objective,
    keep_input_local: bool,
    lossy: Lossy | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> Mapped:
    exact = ranker.best(source.architecture, conditions, objective, keep_input_local)
    if not lossy:
        return exact
    if not source.trained:
        raise GcodecError(
            'a lossy codec is judged by accuracy, and the architecture names no "weights"; train it first'
        )
    found = {
        codec: ranker.best(source.architecture, conditions, objective, keep_input_local, codec)
        for codec in lossy.codecs
    }
    scores = {codec: score(mapped.expected, objective) for codec, mapped in found.items()}
    better = sorted(
        (codec for codec in found if scores[codec] < score(exact.expected, objective)), key=scores.__getitem__
    )
    if not better:
        say("No lossy codec would help on this link.")
        return exact
    before, split = _accuracy(source, exact, lossy.data)
    for codec in better:
        after = _accuracy(source, found[codec], lossy.data)[0]
        is_kept = before - after <= lossy.most_loss + 1e-12
        verdict = "used" if is_kept else "not used"
        say(f"With {codec}, accuracy is {after:.2%} against {before:.2%}, measured on {split}, so it is {verdict}.")
        if is_kept:
            return found[codec]
    return exact


def sends_input(source: Source) -> bool:
    (plan,) = make_plans(source, fallback=False)
    return any(node in plan.carries_input for part in plan.partitions[::2] for node in part.sent)


def _accuracy(source: Source, mapped: Mapped, data: Path) -> tuple[float, str]:
    from gcodec.compiler.bundle.write import compile_bundle
    from gcodec.search.evaluation import evaluate

    with tempfile.TemporaryDirectory() as folder:
        host = find_target("host")
        compile_bundle(replace(source, architecture=mapped.architecture), host, host, Path(folder), fallback=False)
        accuracy = evaluate(folder, data)
    if len(accuracy.errors) == accuracy.samples:
        raise GcodecError(f"none of {data} could be run; the first: {accuracy.errors[0]}")
    return accuracy.overall, accuracy.split
