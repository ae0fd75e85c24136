"""`compile --precision int8`: calibrates on some of a data set's training split, and scores on its held-out split."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gcodec.compiler.source import Source
from gcodec.runtime.errors import GcodecError, InputError
from gcodec.runtime.inputs.preparer import Preparer
from gcodec.runtime.sample import Sample
from gcodec.search.data.layouts import open_dataset
from gcodec.search.data.preparing import prepared
from gcodec.search.evaluation import Accuracy, evaluate
from gcodec.targets.target import Target, find_target

_MOST_SAMPLES = 256
_MOST_NODES = 1 << 20


def in_int8(
    source: Source, data: Path, device: Target, edge: Target, most_loss: float, say: Callable[[str], None]
) -> Source:
    """The model with its larger layers in int8, but for those that would change its outputs too much."""
    if not source.trained:
        raise GcodecError('int8 is judged by accuracy, and the architecture names no "weights"; train it first')
    if device.gpu:
        raise GcodecError(f"GPUs run only fp32, and the device is {device.name}; choose a CPU target, or fp32")
    samples = calibration_samples(source, data)

    from gcodec.compiler.calibrate import calibrate, eligible_layers  # loads TVM

    layers = eligible_layers(source.architecture, ["device"] if edge.gpu else ["device", "edge"])
    if not layers:
        say("No layer on a CPU is large enough to gain from int8, so the model stays in fp32.")
        return source
    found = calibrate(source, samples, layers)
    say(f"In int8: {', '.join(found.layers) or 'no layer'}. Calibrated on {len(samples):,} training samples.")
    for name, error in found.sensitive.items():
        say(f"  {name} stays in fp32: in int8, it alone changed the outputs by {error:.1%} of their spread.")
    if found.layers:
        before, after = (_held_out_accuracy(model, data) for model in (source, found.source))
        change = after.overall - before.overall
        say(
            f"  Accuracy is {after.overall:.2%} against {before.overall:.2%} in fp32 ({100 * change:+.2f} points), "
            f"measured on {after.split}: {after.samples:,} samples."
        )
        if -change > most_loss + 1e-12:
            say("  That loses more than --max-accuracy-loss allows, so the model stays in fp32.")
            return source
    return found.source


def calibration_samples(source: Source, data: Path) -> list[Sample]:
    info = source.architecture.info()
    dataset = open_dataset(data, info).divided()
    if not dataset.train or not dataset.test:
        raise GcodecError(f"{dataset.name} is too small, or has only a test split; int8 needs training samples too")
    split = dataset.train()
    order = np.random.RandomState(0).permutation(len(split.examples))[:_MOST_SAMPLES]
    chosen = (split.examples[index] for index in order)
    samples, nodes, errors = [], 0, []
    for name, x, edge_index, _ in prepared(chosen, Preparer(info, source.words), info.up and split.up):
        if isinstance(x, InputError):
            errors.append(f"{name}: {x}")
        elif nodes < _MOST_NODES:
            samples.append(Sample(x, edge_index))
            nodes += len(x)
    if not samples:
        raise GcodecError("; ".join([f"none of {dataset.name}'s training samples can be run", *errors[:1]]))
    return samples


def _held_out_accuracy(source: Source, data: Path) -> Accuracy:
    from gcodec.compiler.bundle.write import compile_models

    with tempfile.TemporaryDirectory() as folder:
        compile_models([[source]], find_target("host"), find_target("host"), Path(folder), fallback=False, checks=False)
        accuracy = evaluate(folder, data, split="test")
    if len(accuracy.errors) == accuracy.samples:
        raise GcodecError(f"none of {data}'s held-out samples can be run; {accuracy.errors[0]}")
    return accuracy
