"""The PyG module and the reference were written apart, so each checks the other."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch_geometric.data import Batch, Data

from gcodec.compiler import reference
from gcodec.compiler.samples import trial_samples
from gcodec.compiler.source import read_source
from gcodec.runtime.agreement import TOLERANCE, relative_error
from gcodec.runtime.errors import GcodecError, InputError
from gcodec.search.model import GnnModel
from support import needs
from support.models import (
    COMMUNICATE,
    aggregate,
    combine,
    connect,
    graph,
    knn,
    make_source,
    points,
    pool,
    random_source,
)

NORMED = {"dim": 8, "norm": "batch", "act": "relu"}


@pytest.fixture(autouse=True)
def repeatable_torch():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def loaded(source):
    model = GnnModel(source.architecture)
    model.load_weights(source.weights)
    return model.eval()


def as_data(x, edge_index=None):
    return Data(x=torch.from_numpy(x), edge_index=None if edge_index is None else torch.from_numpy(edge_index))


@torch.no_grad()
def run(model, data):
    return model(data.x, data.edge_index, data.batch).numpy()


@pytest.mark.parametrize("seed", range(120))
def test_random_models_agree_with_the_reference_alone_and_in_a_batch(seed):
    source = random_source(seed, extended=seed >= 60)
    model = loaded(source).double()
    samples = trial_samples(source.graph, 60, seed) + trial_samples(source.graph, 60, seed + 1)
    alone = [run(model, as_data(*sample)) for sample in samples]
    for sample, output in zip(samples, alone, strict=True):
        assert relative_error(output, np.atleast_2d(reference.evaluate(source.graph, *sample))) < 1e-6
    together = run(model, Batch.from_data_list([as_data(*sample) for sample in samples]))
    assert relative_error(together, np.concatenate(alone)) < 1e-6


def test_training_reduces_the_loss_and_the_saved_model_means_the_same(tmp_path):
    ops = [knn(4), aggregate("relative distance", "max", NORMED), COMMUNICATE, connect("concat", "input")]
    source = make_source(points(24, normalize="unit_sphere"), *ops, pool("max", "mean"), combine(2), labels=["a", "b"])
    model = GnnModel(source.architecture)
    labels = torch.arange(16) % 2
    clouds = [torch.randn(9 + index, 3) * torch.tensor([1, 1, 0.02 + label]) for index, label in enumerate(labels)]
    batch = Batch.from_data_list([Data(x=cloud) for cloud in clouds])
    optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
    losses = []
    for _ in range(25):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(batch.x, batch=batch.batch), labels)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2

    model.save(tmp_path / "trained.json")
    saved = read_source(tmp_path / "trained.json")
    assert saved.trained and saved.architecture.labels == ["a", "b"]
    expected = np.stack([reference.evaluate(saved.graph, cloud.numpy()) for cloud in clouds])
    assert relative_error(run(model.eval(), batch), expected) <= TOLERANCE


@pytest.mark.parametrize("reduction", ["max", "min", "mean", "sum"])
@pytest.mark.parametrize("edges", [[[], []], [[0], [0]], [[0, 1, 1], [0, 0, 0]]])
def test_gradients_are_finite_at_zero_distance_and_without_edges(reduction, edges):
    ops = [aggregate("distance source", reduction, NORMED), pool(reduction), combine(**NORMED)]
    model = GnnModel(make_source(graph(3, 3, 4, normalize="unit_sphere"), *ops).architecture)
    x = torch.ones(3, 4, requires_grad=True)
    model(x, torch.tensor(edges, dtype=torch.long)).sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *model.parameters()))
    assert all(np.isfinite(tensor).all() for tensor in model.weights().values())


def test_the_state_dict_is_the_weights_file(tmp_path):
    source = make_source(points(9), knn(2), aggregate("source", "max", NORMED, id="conv"), combine(**NORMED))
    loaded(source).save(tmp_path / "model.json")
    model = GnnModel(source.architecture)
    assert model.state_dict().keys() == source.weights.keys()
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    np.testing.assert_equal(model.weights(), source.weights)


def test_any_id_names_its_weights(tmp_path):
    ids = ["a.b", "a", "%a%2Eb", "training", "%training", "forward", "weights", "precision", "_modules", "é /"]
    source = make_source(points(9), *(combine(3, id=name, norm="batch") for name in ids))
    model = loaded(source)
    model.save(tmp_path / "model.json")
    np.testing.assert_equal(read_source(tmp_path / "model.json").weights, source.weights)
    x = np.eye(3, dtype=np.float32)
    assert relative_error(run(model, as_data(x)), reference.evaluate(source.graph, x)) <= TOLERANCE


def test_mistakes_are_named(tmp_path):
    source = make_source(points(9), combine(2))
    model = loaded(source)
    with pytest.raises(GcodecError, match=r"combine0\.bias"):
        model.load_weights({"combine0.weight": np.zeros((2, 3)), "combine0.bias": np.zeros(1)})
    with pytest.raises(GcodecError, match=r"combine1\.bias"):
        model.load_weights({**source.weights, "combine1.bias": np.zeros(2)})
    np.testing.assert_equal(model.weights(), source.weights)
    with pytest.raises(InputError, match=r"\[nodes, 3\]"):
        model(torch.zeros(2, 9, 3))
    with pytest.raises(InputError, match="batch by name"):
        model(torch.zeros(9, 3), torch.zeros(9, dtype=torch.long))
    with pytest.raises(GcodecError, match=r"\.json"):
        model.save(tmp_path / "model.safetensors")


def test_the_trained_model_gives_its_published_outputs():
    data = needs.data()
    model = loaded(read_source(data.parent / "arch/trained.json")).double()
    clouds = np.load(data / "modelnet/modelnet40_test.npz")["points"][::100, :256]
    output = run(model, Batch.from_data_list([as_data(cloud) for cloud in clouds]))
    assert relative_error(output, np.load(data.parent / "arch/trained-expected.npy")[::100]) <= TOLERANCE
