"""The lossy codecs, on every back end and in training."""

import numpy as np
import pytest
import torch

from gcodec.compiler import reference
from gcodec.compiler.plans import make_plans
from gcodec.compiler.samples import trial_samples
from gcodec.compiler.verify import verify_bundle
from gcodec.runtime import InputError
from gcodec.runtime.agreement import TOLERANCE, codec_error, relative_error
from gcodec.runtime.sample import Sample
from gcodec.search.model import GnnModel
from support.backends import BACKENDS
from support.bundles import CLASSIFIER, build, uniform
from support.models import (
    COMMUNICATE,
    aggregate,
    combine,
    connect,
    knn,
    make_source,
    points,
    pool,
    random_source,
    with_codecs,
)

CUT_SEEDS = [seed for seed in range(300, 400) if random_source(seed).graph.stages > 1][:18]


def there_and_back(spec, codec, *before):
    """Its output is what the edge decoded."""
    return make_source(spec, *before, {**COMMUNICATE, "codec": codec}, connect("concat", "last" if before else "input"))


@pytest.mark.parametrize("seed", CUT_SEEDS)
def test_random_lossy_models_agree_with_the_reference_and_with_training(compiled, seed):
    source = with_codecs(random_source(seed), *np.roll(["int8", "fp16"], seed).tolist())
    backend, module = compiled(source, BACKENDS[CUT_SEEDS.index(seed) % 6]), GnnModel(source.architecture).double()
    module.load_weights(source.weights)
    for x, edge_index in trial_samples(source.graph, 130, seed):
        backend.check(x, edge_index)
        trained = module.eval()(torch.tensor(x), None if edge_index is None else torch.tensor(edge_index))
        expected = reference.evaluate(source.graph, x, edge_index)
        assert relative_error(trained.detach().numpy().reshape(expected.shape), expected) <= TOLERANCE


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_fp16_rounds_every_half_and_every_tie_as_ieee_does(compiled, backend):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    x = np.concatenate([halves, -ties, np.nextafter(ties, 1e9), np.nextafter(ties, 0), [65519.996, 1e-30]], dtype="f4")
    x = np.resize(x, (6700, 19))
    for replay in compiled(there_and_back(points(*x.shape), "fp16"), backend).replays:
        np.testing.assert_array_equal(replay.run(Sample(x))[0][:, :19], x.astype(np.float16))
        with pytest.raises(InputError, match="overflow"):
            replay.run(Sample(np.full((1, 19), -65520, np.float32)))


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_int8_rounds_half_to_even_by_channel_and_keeps_a_constant(compiled, backend):
    x = np.float32([[0, 0.1, -2], [0.5, 0.1, 508], [1.5, 0.1, 1], [2.5, 0.1, 3], [255, 0.1, 4.9]])
    expected = np.float32([[0, 0.1, -2], [0, 0.1, 508], [2, 0.1, 2], [2, 0.1, 2], [255, 0.1, 4]])
    for replay in compiled(there_and_back(points(9, 21), "int8"), backend).replays:
        np.testing.assert_array_equal(replay.run(Sample(np.tile(x, 7)))[0][:, :21], np.tile(expected, 7))
    for replay in compiled(there_and_back(points(1, 5), "int8", pool("max", id="last")), backend).replays:
        np.testing.assert_array_equal(replay.run(Sample(x[None, :, 0].copy()))[0][:5], expected[:, 0])


def test_the_device_keeps_exact_copies_and_the_return_is_exact():
    x, int8 = uniform(9, 3), {**COMMUNICATE, "codec": "int8"}
    source = make_source(points(9), int8, combine(2), int8, connect("concat", "input"))
    np.testing.assert_array_equal(reference.evaluate(source.graph, x)[:, :3], x)
    (plan, _) = make_plans(make_source(points(9), knn(2), int8, aggregate("source", "sum")))
    assert [[field.is_lossy for field in layout] for layout in plan.layouts] == [[True, False], [False], [False]]


def test_a_lossy_bundle_verifies_and_a_coarser_codec_would_not(tmp_path):
    bundle = build(with_codecs(CLASSIFIER, "int8", "fp16"), tmp_path, "pi4")
    assert [finding.verdict for finding in verify_bundle(bundle)] == ["passed"] * 6
    x = uniform(50, 4)
    assert codec_error(np.round(x * 50) / 50, x, "int8") > TOLERANCE < codec_error(x * 1.001, x, "fp16")


def test_raw_input_on_the_link_is_noticed():
    def exposed(*ops):
        plan = make_plans(make_source(points(9), *ops))[0]
        return any(node in plan.carries_input for node in plan.partitions[0].sent)

    assert exposed(COMMUNICATE, combine(2))
    assert exposed(combine(4), COMMUNICATE, connect("concat", "input"))
    assert exposed(knn(2), aggregate("target relative", "max"), COMMUNICATE, combine(2))
    assert not exposed(knn(2), combine(4), COMMUNICATE, aggregate("source", "max"))
