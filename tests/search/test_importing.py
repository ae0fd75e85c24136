"""`from_pyg`: each result is compared with its module here too, on inputs that the import did not see."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.utils import scatter

from benchmarks import pyg_models
from gcodec.compiler import reference
from gcodec.compiler.source import read_source
from gcodec.runtime import load
from gcodec.runtime.agreement import TOLERANCE, relative_error
from gcodec.runtime.errors import GcodecError
from gcodec.search import from_pyg
from gcodec.search.importing import pyg
from support.bundles import build
from support.modules import Module, cut_in_half, seeded


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_graph(nodes, features=6):
    return torch.randn(nodes, features), torch.randint(nodes, (2, 3 * nodes)), torch.zeros(nodes, dtype=torch.long)


def imported(model, *example, **options):
    return from_pyg(model, *example, **{"nodes": 70, "normalize": "none", "say": lambda _: None, **options}).source


def assert_same(model, source, arguments, *sample):
    with torch.no_grad():
        expected = model.eval()(*arguments).numpy()
    output = reference.evaluate(source.graph, *(array.numpy() for array in sample))
    assert relative_error(output, expected.reshape(output.shape)) <= TOLERANCE


def cloud(nodes):
    return Batch.from_data_list([Data(pos=torch.randn(nodes, 3), x=torch.randn(nodes, 3))])


def graph_of(features, as_data=False):
    def make(nodes):
        x, edges, batch = random_graph(nodes, features)
        return ([Data(x, edges, batch=batch)] if as_data else [x, edges, batch]), (x, edges)

    return make


USERS_MODELS = {
    "DgcnnClassifier": lambda n: ([data := cloud(n)], [data.pos]),
    "DgcnnSegmenter": lambda n: ([data := cloud(n)], [torch.cat([data.pos, data.x], dim=1)]),
    "ResidualEdgeNet": lambda n: ([(data := cloud(n)).pos, data.batch], [data.pos]),
    "LocalPointNet": lambda n: ([(data := cloud(n)).pos, data.batch], [data.pos]),
    "PointNet": lambda n: ([(pos := cloud(n).pos).T[None]], [pos]),
    "Gin": graph_of(7),
    "GraphSage": graph_of(21, as_data=True),
    "Gcn": graph_of(7),
    "jumping_graph_conv": graph_of(21),
}


@pytest.mark.parametrize("name", USERS_MODELS)
def test_users_models_go_from_module_to_split_bundle(name, tmp_path):
    model, make = seeded(getattr(pyg_models, name)()), USERS_MODELS[name]
    options = {"edges": 300} if len(make(5)[1]) == 2 else {"normalize": "none"}
    from_pyg(model, *make(40)[0], nodes=60, **options).save(tmp_path / "arch.json")
    source = read_source(tmp_path / "arch.json")
    arguments, sample = make(23)
    assert_same(model, source, arguments, *sample)
    if name not in ("DgcnnSegmenter", "Gin", "Gcn"):  # the benchmark compiles them all
        return
    with load(build(cut_in_half(source), tmp_path / "bundle")) as bundle, torch.no_grad():
        for arguments, sample in map(make, (9, 47)):
            output = bundle(*(array.numpy() for array in sample))
            assert relative_error(output, model.eval()(*arguments).numpy().reshape(output.shape)) <= TOLERANCE


def mlp(*widths, **keys):
    return gnn.MLP(list(widths), **keys)


def by_hand(m, x, e, b):
    sources, targets = e
    offsets = x[sources] - x[targets]
    return scatter(m.a(torch.cat([offsets, offsets.norm(dim=1, keepdim=True)], 1)).relu(), targets, 0, len(x), "min")


def in_place(m, x, e, b):
    total = torch.zeros(len(x), 6)
    total += m.a(x)
    total -= x
    total *= 2
    return total.relu_()


def two_graphs(m, x, e, b):
    first = gnn.knn_graph(x[:, :3], 4, b)
    x = m.a(x, first)
    return m.a(m.a(x, gnn.knn_graph(x, 3, loop=True, cosine=True)), first)


LAYERS = {
    "GCNConv": lambda: gnn.GCNConv(6, 3),
    "GCNConv, cached and improved": lambda: gnn.GCNConv(6, 9, cached=True, improved=True),
    "GCNConv without loops": lambda: gnn.GCNConv(6, 9, add_self_loops=False, bias=False),
    "GCNConv without weights": lambda: gnn.GCNConv(6, 9, normalize=False),
    "SGConv": lambda: gnn.SGConv(6, 4, K=2, cached=True),
    "TAGConv": lambda: gnn.TAGConv(6, 4),
    "APPNP": lambda: gnn.APPNP(3, 0.1),
    "SAGEConv": lambda: gnn.SAGEConv(6, 1),
    "SAGEConv, projected and normalised": lambda: gnn.SAGEConv(6, 5, "max", normalize=True, project=True),
    "SAGEConv with three reductions": lambda: gnn.SAGEConv(6, 5, ["min", "mean", "sum"], root_weight=False),
    "GraphConv": lambda: gnn.GraphConv(6, 5, "max"),
    "GINConv": lambda: gnn.GINConv(mlp(6, 8, 4, act="prelu", norm="batch_norm"), eps=0.3),
    "EdgeConv": lambda: gnn.EdgeConv(mlp(12, 8, 4, act="silu", act_first=True), "mean"),
    "EdgeConv ending in a norm": lambda: gnn.EdgeConv(pyg_models.block(12, 5)),
    "EdgeConv with no layers": lambda: gnn.EdgeConv(nn.Identity()),
    "GIN": lambda: gnn.GIN(6, 8, 2, 3, jk="cat", norm="batch_norm"),
    "GCN with the largest of its layers": lambda: gnn.GCN(6, 4, 3, jk="max"),
    "GraphSAGE": lambda: gnn.GraphSAGE(6, 8, 2, norm="layer_norm", norm_kwargs={"mode": "node", "eps": 1e-3}),
}
ACTIVATIONS = [
    *(nn.ReLU6(), nn.LeakyReLU(), nn.LeakyReLU(0.2), nn.ELU(), nn.ELU(0.5), nn.SELU(), nn.GELU(), nn.GELU("tanh")),
    *(nn.SiLU(), nn.Sigmoid(), nn.Tanh(), nn.PReLU(6), nn.Softmax(1), nn.LogSoftmax(-1), nn.LayerNorm(6)),
]
MODULES = {
    **{name: lambda make=make: Module(lambda m, x, e, b: m.a(x, e), a=make()) for name, make in LAYERS.items()},
    **{repr(act): lambda act=act: Module(lambda m, x, e, b: m.a(x * 4), a=act) for act in ACTIVATIONS},
    **{
        f"DynamicEdgeConv ending in a norm, {how}": lambda how=how: Module(
            lambda m, x, e, b: m.a(x, b), a=gnn.DynamicEdgeConv(pyg_models.block(12, 9), 5, how)
        )
        for how in ("max", "min", "mean", "sum")
    },
    "messages by hand": lambda: Module(by_hand, a=nn.Linear(7, 5)),
    "in place": lambda: Module(in_place, a=nn.Linear(6, 6)),
    "two graphs": lambda: Module(two_graphs, a=gnn.EdgeConv(mlp(12, 6))),
    "the other flow throughout": lambda: Module(
        lambda m, x, e, b: m.a(x, gnn.knn_graph(x, 3, flow="target_to_source")),
        a=gnn.GraphConv(6, 2, flow="target_to_source"),
    ),
    **{
        f"PointNetConv, which adds loops, loop={loop}": lambda loop=loop: Module(
            lambda m, x, e, b: m.a(x, x[:, :3], gnn.knn_graph(x[:, :3], 4, b, loop)), a=gnn.PointNetConv(mlp(9, 4))
        )
        for loop in (False, True)
    },
    "a stack": lambda: Module(lambda m, x, e, b: torch.stack([x, m.a(x), x.tanh()], 1).mean(1), a=mlp(6, 6)),
    "the lesser of two": lambda: Module(
        lambda m, x, e, b: torch.min(x, torch.addmm(x, x, m.a.weight)), a=nn.Linear(6, 6)
    ),
    "between softmaxes": lambda: Module(lambda m, x, e, b: torch.hstack([x.softmax(1).log(), x.log_softmax(1).exp()])),
    "a value read twice": lambda: Module(lambda m, x, e, b: (h := m.a(x)) + m.b(h).tanh(), a=mlp(6, 6), b=mlp(6, 6)),
    "centring": lambda: Module(lambda m, x, e, b: 1 - (x - x.mean(0)) / torch.arange(1, 7)),
    "columns": lambda: Module(lambda m, x, e, b: torch.cat([*x.chunk(2, dim=1)[::-1], x[:, 2].unsqueeze(-1)], -1)),
    "a pool for each node": lambda: Module(lambda m, x, e, b: x.amax(dim=0, keepdim=True).repeat(len(x), 1)),
    "pooling modules": lambda: Module(lambda m, x, e, b: m.a(x, b), a=gnn.MultiAggregation(["max", "mean"])),
    "a 1 x 1 Conv2d": lambda: Module(
        lambda m, x, e, b: F.adaptive_avg_pool1d(m.a(x.t()[None, :, :, None]).squeeze(-1), 1).flatten(1),
        a=nn.Sequential(nn.Conv2d(6, 4, 1, bias=False), nn.BatchNorm2d(4, eps=0.1), nn.ReLU()),
    ),
    "a width of the traced size": lambda: Module(lambda m, x, e, b: m.a(x), a=mlp(6, 211, 2)),
    "unsupported work that is not used": lambda: Module(lambda m, x, e, b: [x.sort(0), x @ torch.ones(6, 2)][1]),
    "the input itself": lambda: Module(lambda m, x, e, b: x),
}


@pytest.mark.parametrize("name", MODULES)
def test_supported_modules(name):
    model = seeded(MODULES[name]())
    source = imported(model, *random_graph(20), **({"edges": 200} if name in (*LAYERS, "messages by hand") else {}))
    x, edges, batch = random_graph(33)
    assert_same(model, source, (x, edges, batch), x, edges)


def stale_view(m, x, e, b):
    view = (h := x * 1).view(-1, 6)
    h.relu_()
    return view


def wrapping(layer):
    return Module(lambda m, x, e, b: m.block(x, e, b), block=Module(lambda m, x, e, b: m.conv(x, e), conv=layer))


REFUSED = [
    (wrapping(gnn.GATConv(6, 4)), r"block\.conv \(GATConv\).* it .*Supported: EdgeConv"),
    (wrapping(gnn.SAGEConv(6, 4, "std")), r"block\.conv \(SAGEConv\), in block\.conv\.aggr_module"),
    (wrapping(gnn.GraphConv(6, 4, flow="target_to_source")), "against the direction"),
    (wrapping(gnn.GCNConv(6, 4, flow="target_to_source")), "against the direction"),
    (wrapping(gnn.EdgeConv(nn.LayerNorm(12))), "layer_norm on each edge"),
    (
        Module(lambda m, x, e, b: m.a(x, e, b), a=Module(lambda m, x, e, b: x if x.sum() > 0 else -x)),
        r"^a \(Module\).*control flow",
    ),
    (Module(lambda m, x, e, b: x / x.max().item()), "control flow"),
    (Module(lambda m, x, e, b: torch.from_numpy(x.numpy())), "into Python"),
    (Module(lambda m, x, e, b: m.a(x), a=nn.Softplus()), r"a \(Softplus\), at modules.py:\d+: it calls softplus"),
    (Module(lambda m, x, e, b: m.a(x.T), a=nn.Conv1d(6, 2, 3, padding=1)), "kernel larger than 1"),
    (Module(lambda m, x, e, b: m.a(x), a=nn.BatchNorm1d(6, track_running_stats=False)), "own statistics"),
    (Module(lambda m, x, e, b: F.dropout(x, 0.5)), r"training=self\.training"),
    (Module(lambda m, x, e, b: x * x.sigmoid()), "multiplies two values"),
    (Module(lambda m, x, e, b: x.softmax(0)), "across the nodes"),
    (Module(lambda m, x, e, b: x[x[:, 0] > 0]), "calls gt"),
    (Module(lambda m, x, e, b: x.flip(0)), "reorders nodes"),
    (Module(lambda m, x, e, b: x.view(6, -1)), "mixes different nodes"),
    (Module(lambda m, x, e, b: x.to(torch.half).float()), "converts"),
    (Module(lambda m, x, e, b: x[x.max(0)[1]]), "uses the indices"),
    (Module(lambda m, x, e, b: x + torch.randn_like(x)), "calls randn_like"),
    (Module(lambda m, x, e, b: (x, x)), "returns a tuple"),
    (Module(lambda m, x, e, b: x.view(20, 6)), "fails on a sample of 211 nodes"),
    (Module(lambda m, x, e, b: m.a(m.a(x, gnn.knn_graph(x, 2)), e), a=gnn.GraphConv(6, 6)), "cannot go back"),
    (Module(stale_view), "changes a view of a tensor in place"),
    (Module(lambda m, x, e, b: m.a(x, x, e), a=gnn.PointNetConv()), "drops a graph's loops"),
    (Module(lambda m, x, e, b: x[gnn.fps(x, b)]), "not supported"),
    (Module(lambda m, x, e, b: x @ x.T), "--layout dgcnn"),
    (Module(lambda m, x, e, b: x.exp()), "calls exp"),
    # Only the comparison can see these.
    (Module(lambda m, x, e, b: x.sum(0) / len(x)), "differs by .* on the example"),
    (Module(lambda m, x, e, b: x if len(x) > 10 else -x), "differs by .* on a fresh sample of 1 node,"),
    (Module(lambda m, x, e, b: x + torch.rand(6)), "differs by"),
]


@pytest.mark.parametrize(("model", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_what_cannot_be_imported_is_named(model, message):
    with pytest.raises(GcodecError, match=message):
        imported(model, *random_graph(20))
    assert model.training and not any(module._forward_hooks for module in model.modules())


def test_a_wrong_weight_is_caught(monkeypatch):
    write = pyg.write_operations

    def spoil(*arguments):
        operations, weights = write(*arguments)
        weights["second.mlp.0.weight"][0] += 0.1
        return operations, weights

    monkeypatch.setattr(pyg, "write_operations", spoil)
    with pytest.raises(GcodecError, match="differs"):
        imported(seeded(pyg_models.DgcnnSegmenter()), cloud(40))


def test_ties_in_the_example_do_not_fail_the_comparison():
    grid = torch.cartesian_prod(*[torch.arange(4.0)] * 3) / 3
    model = seeded(Module(lambda m, x, e, b: m.b(m.a(x), b), a=nn.Linear(3, 9), b=gnn.DynamicEdgeConv(mlp(18, 4), 5)))
    assert imported(model, grid, None, None).architecture.input.kind == "points"


def test_points_need_their_preparation_stated():
    model, example = pyg_models.LocalPointNet(), (torch.randn(30, 3) * 9, None)
    for stated in ({}, {"nodes": 64}, {"normalize": "none"}):
        with pytest.raises(GcodecError, match=r"state normalize .* and nodes"):
            from_pyg(model, *example, **stated)
    with pytest.warns(UserWarning, match="not normalised to unit_cube"):
        spec = imported(model, *example, normalize="unit_cube", up="z").architecture.input
    assert (spec.nodes, spec.normalize, spec.up) == (70, "unit_cube", "z")


def test_only_positions_are_normalised():
    class Net(nn.Module):
        def forward(self, colours, places):
            return torch.cat([colours, 2 * places], dim=1)

    example = torch.rand(9, 3), torch.tensor([[1.0, 0, 0], [-1, 0, 0], [0, 0, 0]] * 3)
    with pytest.raises(GcodecError, match=r"these are colours \(3\), then places \(3\); mark"):
        imported(Net(), *example, normalize="unit_cube")
    source = imported(Net(), *example, normalize="unit_cube", inputs=["x", "pos"])
    assert_same(Net(), source, example, torch.cat([example[1] * 5 + 1, example[0]], dim=1))


def test_graph_bounds_are_printed_and_other_attributes_must_be_unread(capsys):
    graphs = [Data(*random_graph(nodes)[:2], edge_attr=torch.ones(3 * nodes), y=torch.ones(1)) for nodes in (8, 5)]
    conv = gnn.GCNConv(6, 2, cached=True)

    class Net(nn.Module):
        def __init__(self, is_weighted):
            super().__init__()
            self.conv, self.is_weighted = conv, is_weighted

        def forward(self, data):
            x = self.conv(data.x, data.edge_index, data.edge_attr if self.is_weighted else None)
            return gnn.global_add_pool(x, data.batch, data.num_graphs)

    Net(False)(batch := Batch.from_data_list(graphs))
    cache = conv._cached_edge_index
    from_pyg(Net(False), batch)
    printed = capsys.readouterr().out
    assert "10,000 nodes and 100,000 edges" in printed and "on 1, 2, 5, 8, 53, 10,000 nodes" in printed
    assert conv._cached_edge_index is cache
    with pytest.raises(GcodecError, match="it reads edge_attr"):
        from_pyg(Net(True), batch)
    with pytest.raises(GcodecError, match="past the bounds"):
        from_pyg(Net(False), batch, edges=20)


def test_dgcnn_comes_out_as_a_person_would_write_it():
    operations = imported(pyg_models.DgcnnClassifier(), cloud(30), nodes=30).architecture.ops
    expected = ["sample", "aggregate"] * 4 + [
        "connect",
        "combine",
        "pool",
        "combine",
        "combine",
        "combine",
        "normalize",
    ]
    assert [operation.op for operation in operations] == expected
    assert operations[1].message == ["target", "relative"] and operations[1].id == "convs_0"


def test_the_supplied_knn_searches_within_each_graph():
    x, y = torch.randn(30, 4), torch.randn(7, 4)
    in_x, in_y = torch.arange(30) // 20, torch.arange(7) // 3 % 2
    in_y = in_y.sort().values
    distances = torch.cdist(y, x) + 1e3 * (in_y[:, None] != in_x)
    np.testing.assert_array_equal(gnn.knn(x, y, 3, in_x, in_y)[1].view(7, 3), distances.argsort(dim=1)[:, :3])
    sources, targets = gnn.knn_graph(x, 12, in_x)
    assert (in_x[sources] == in_x[targets]).all() and targets.bincount().tolist() == [12] * 20 + [9] * 10
