"""`gcodec import`: modules by name, checkpoints, the DGCNN layout and the twelve-slot encoding."""

import argparse
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import pyg_models
from gcodec.compiler import reference
from gcodec.compiler.source import read_source
from gcodec.runtime.agreement import TOLERANCE, relative_error
from support.bundles import uniform
from support.in_process import fails, succeeds
from support.modules import seeded

GIN = "benchmarks.pyg_models:Gin", "--arg", "5", "--arg", "hidden=8", "--arg", "layers = 2", "--nodes", 60
PUBLISHED = [
    "1 5 3 2 3 2 1 2 0 2 2 4,2 0 0 6 0 6 4 6 0 6 6 3: 584.8 ms",
    "3 0 5 0 1 0 1 2 0 2 2 4,0 0 0 0 2 0 4 6 0 6 6 3: 491.5 ms",
    "1 0 0 1 3 2 1 2 5 1 0 4,2 0 0 2 0 6 4 6 0 4 0 3: 643.3 ms",
    "1 5 1 0 3 0 2 0 1 0 4 1,2 0 2 0 0 0 6 0 4 0 3 4: 57.9 ms",
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def state():
    tensors = seeded(pyg_models.Gin(5, 8, layers=2)).state_dict()
    torch.save(tensors, "gin.pt")
    return tensors


class Trap:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def prefixed(tensors, prefix):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def test_checkpoints_as_they_are_saved_give_one_model(state, tmp_path):
    extras = {"epoch": 3, "accuracy": np.float64(0.9), "args": argparse.Namespace(data=tmp_path)}
    torch.save({"gnn": state, "confusion": np.eye(2), "trap": Trap(shutil.copy, "gin.pt", "ran")}, "own.pt")
    torch.save({"model_state_dict": prefixed(state, "module."), **extras}, "parallel.pth")
    torch.save({"state_dict": prefixed(state, "model._orig_mod.")}, "lightning.ckpt")
    torch.save(state, "old.t7", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(state, "safe.bin")
    digests = set()
    for file in ("gin.pt", "parallel.pth", "lightning.ckpt", "old.t7", "safe.bin", "own.pt"):
        printed = succeeds("import", *GIN, "--edges", 99, "--weights", file)
        digests.add(read_source(tmp_path / "imported/Gin/arch.json").digest)
    assert len(digests) == 1 and "60 nodes and 99 edges. Columns: x (5)" in printed
    assert "defaults of the constructor: classes=2." in printed and not (tmp_path / "ran").exists()


def test_bad_checkpoints_are_named_and_run_no_code(state, tmp_path):
    torch.save({"state_dict": state, "extra": Trap(os.mkdir, "ran")}, "trap.pt")
    torch.save(Trap(exec, "import os; os.mkdir('ran')"), "exec.pt")
    torch.save({"student": state, "teacher": state}, "two.pt")
    torch.save(pyg_models.PointNet().head, "module.pt")
    torch.save([1, 2], "list.pt")
    torch.save({**state, "head.lins.1.bias": torch.tensor([0, torch.nan])}, "nan.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "gin.pt").read_bytes()[:-99])
    (tmp_path / "empty.pt").touch()
    (tmp_path / "lfs.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    messages = {"trap": "mkdir", "module": "state_dict()", "list": "no state dict", "nan": "NaN", "cut": "not a whole"}
    messages |= {"exec": "no state dict", "two": 'under "student", "teacher"'}
    for name, message in (messages | {"empty": "not a whole", "lfs": "git lfs pull", "none": "No such file"}).items():
        assert message in fails("import", *GIN, "--weights", f"{name}.pt")
    assert not (tmp_path / "ran").exists() and not (tmp_path / "imported").exists()


def test_mistakes_in_the_command_are_named(state, tmp_path):
    safetensors.torch.save_file(state, "gin.safetensors")
    weights, gin = ("--weights", "gin.pt"), (*GIN, "--edges", 99)
    for arguments, message in [
        (("gin.pt",), "--layout dgcnn"),
        (("benchmarks.pyg_models:jumping_graph_conv",), "--weights FILE"),
        (("benchmarks.pyg_models:Ginn", *weights), "it defines DgcnnClassifier, "),
        (("absent:Net", *weights), "path/to/file.py:Class"),
        (("absent.py:Net", *weights), "no file absent.py"),
        ((*GIN, "--arg", "depth=2", *weights), "--arg NAME=VALUE"),
        ((*GIN, "--arg", "classes=3", *weights), "size mismatch for head.lins.1.weight"),
        ((*GIN, *weights, "--features", 4), "4 features after entering convs.0.nn.lins.0 (Linear), it raised"),
        ((*GIN, *weights, "--inputs", "x,edge_idx"), 'did you mean "edge_index"'),
        ((*GIN, *weights, "--k", 4), "--k does not apply"),
        ((*GIN, *weights, "--normalize", "sphere"), 'did you mean "unit_sphere"'),
        ((*gin, *weights, "--labels", "a,b,c"), "3 for 2 outputs"),
        ((*gin, *weights, "--check-on", "gin.pt"), "gin.pt"),
        ((*gin, "--weights", "gin.safetensors", "-o", "gin.json"), "gin.safetensors is in the way"),
    ]:
        assert message in fails("import", *arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gin.pt", "gin.safetensors"]


@pytest.mark.parametrize(
    ("name", "columns"),
    [("DgcnnSegmenter", "pos (3), then x (3)"), ("PointNet", "x (3)"), ("jumping_graph_conv", "x (21)")],
)
def test_the_example_is_found_from_the_module(name, columns):
    torch.save(getattr(pyg_models, name)().state_dict(), "model.pt")
    options = "--weights", "model.pt", "--nodes", 40, "--normalize", "none", *["--edges", 99] * name.islower()
    assert f"Columns: {columns}." in succeeds("import", f"benchmarks.pyg_models:{name}", *options)


def test_a_file_with_a_lazy_layer_and_its_own_argument_names(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/__init__.py").write_text("OUTPUTS = 2\n")
    (tmp_path / "models/lazy_net.py").write_text(
        "import torch, torch_geometric.nn as gnn\n"
        "from . import OUTPUTS\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self, how: NeverImported):\n"
        "        super().__init__()\n"
        "        self.conv = gnn.SAGEConv(-1, OUTPUTS, how)\n"
        "    def forward(self, links: NeverImported, rows):\n"
        "        return self.conv(rows, links)\n"
    )
    shapes = {"lin_l.weight": (2, 9), "lin_l.bias": (2,), "lin_r.weight": (2, 9)}
    torch.save({f"conv.{name}": torch.randn(shape) for name, shape in shapes.items()}, "net.pt")
    np.savez("graph.npz", x=uniform(11, 9), edge_index=[[0, 1], [1, 2]])
    (tmp_path / "labels.txt").write_bytes("\ufeffcafé, black\r\n\r\n tea \r\n".encode())
    command = "import", "models/lazy_net.py:Net", "--arg", "max", "--weights", "net.pt", "--nodes", 50, "--edges", 99
    assert 'forward takes "links"' in fails(*command)
    printed = succeeds(*command, "--inputs", "edge_index, x", "--check-on", "graph.npz", "--labels", "labels.txt")
    assert " 11, " in printed
    assert read_source(tmp_path / "imported/Net/arch.json").architecture.labels == ["café, black", "tea"]


def test_what_a_data_holds_is_not_guessed(tmp_path):
    (tmp_path / "of_data.py").write_text(
        "from torch_geometric.nn import GraphConv\n"
        "class Weighted(GraphConv):\n"
        "    def forward(self, data):\n"
        "        return super().forward(data.x, data.edge_index, data.edge_weight)\n"
        "class Either(GraphConv):\n"
        "    def forward(self, data):\n"
        "        return super().forward(data.pos if data.x is None else data.x, data.edge_index)\n"
    )
    torch.save(pyg_models.GraphConv(3, 2).state_dict(), "net.pt")
    options = "--arg", 3, "--arg", 2, "--weights", "net.pt", "--nodes", 50, "--edges", 99
    assert "it reads edge_weight" in fails("import", "of_data:Weighted", *options)
    assert "--features 3 or --features 0" in fails("import", "of_data:Either", *options)
    for features, columns in ((0, "pos (3)"), (3, "x (3)")):
        assert f"Columns: {columns}." in succeeds("import", "of_data:Either", *options, "--features", features)


class DenseDgcnn(nn.Module):
    """Has the tensors of the authors' classifier, and gathers a dense `[1, 2c, n, k]` for each layer."""

    def __init__(self, edge_widths=(8, 12, 16), embedding=24, classes=40):
        super().__init__()
        self.edge_layers = len(edge_widths)
        shapes = [(2 * a, b, nn.Conv2d, nn.BatchNorm2d) for a, b in zip((3, *edge_widths), edge_widths, strict=False)]
        for i, (a, b, conv, norm) in enumerate([*shapes, (sum(edge_widths), embedding, nn.Conv1d, nn.BatchNorm1d)], 1):
            self.add_module(f"bn{i}", norm(b))
            self.add_module(f"conv{i}", nn.Sequential(conv(a, b, 1, bias=False), self.get_submodule(f"bn{i}")))
        self.linear1, self.bn5 = nn.Linear(2 * embedding, 20, bias=False), nn.BatchNorm1d(20)
        self.linear2, self.bn6, self.linear3 = nn.Linear(20, 10), nn.BatchNorm1d(10), nn.Linear(10, classes)

    def forward(self, x, k):
        found = []
        for i in range(1, self.edge_layers + 1):
            own = x[:, None].expand(-1, k, -1)
            messages = torch.cat([x[torch.cdist(x, x).topk(k, largest=False)[1]] - own, own], dim=2)
            x = F.leaky_relu(self.get_submodule(f"conv{i}")(messages.permute(2, 0, 1)[None]), 0.2).amax(3)[0].T
            found.append(x)
        x = F.leaky_relu(self.conv4(torch.cat(found, dim=1).T[None]), 0.2)
        x = F.leaky_relu(self.bn5(self.linear1(torch.cat([x.amax(2), x.mean(2)], dim=1))), 0.2)
        return self.linear3(F.leaky_relu(self.bn6(self.linear2(x)), 0.2))[0]


def test_the_dgcnn_layout(tmp_path):
    model, x = seeded(DenseDgcnn()).eval(), uniform(50, 3)
    torch.save(nn.DataParallel(model).state_dict(), "model.t7", _use_new_zipfile_serialization=False)
    printed = succeeds("import", "model.t7", "--layout", "dgcnn")
    assert "8, 12, 16, 24, 20, 10, 40" in printed and "does not say: --k 20 --up y --nodes 1024" in printed
    assert read_source(tmp_path / "imported/dgcnn/arch.json").architecture.labels[8] == "chair"
    assert "Stated: --k 7 --normalize none" in succeeds(
        "import", "model.t7", "--layout", "dgcnn", "--k", 7, "--normalize", "none", "-o", "seven.json"
    )
    output = reference.evaluate(read_source(tmp_path / "seven.json").graph, x)
    assert relative_error(output, model.double()(torch.tensor(x).double(), 7).detach().numpy()) <= TOLERANCE


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"conv1.0.weight": None}, 'no tensor "conv1.0.weight"'),
        ({"bn5.running_var": None}, 'no tensor "bn5.running_var"'),
        ({"transform.weight": torch.ones(3)}, 'no layer uses the tensor "transform.weight"'),
        ({"conv2.0.weight": torch.ones(12, 8, 1, 1)}, "need [12, 16]"),
        ({"conv2.0.weight": torch.ones(12, 16, 1, 3)}, "not a 1 x 1"),
        ({"bn6.running_var": -torch.ones(10)}, "negative variance"),
    ],
)
def test_other_layouts_are_refused(change, message):
    torch.save({name: x for name, x in (DenseDgcnn().state_dict() | change).items() if x is not None}, "model.t7")
    assert message in fails("import", "model.t7", "--layout", "dgcnn")


def test_the_published_encodings(tmp_path):
    (tmp_path / "samples.txt").write_text("\r\n".join(PUBLISHED))
    assert "choose one with --line" in fails("import", "samples.txt", "--layout", "slots")
    for line in range(1, 5):
        succeeds("import", "samples.txt", "--layout", "slots", "--line", line, "-o", f"{line}.json")
    succeeds("import", PUBLISHED[3], "--layout", "slots", "-o", "typed.json")
    source = read_source(tmp_path / "typed.json")
    assert source.digest == read_source(tmp_path / "4.json").digest and not source.trained
    work = [op for op in source.architecture.ops if op.op != "connect"]
    assert [getattr(op, "dim", op.op) for op in work] == [
        *(32, "communicate", 32, "sample", "aggregate", 128, "pool", 128, 512, 256, 40)
    ]
    assert (work[3].k, work[4].message, work[4].reduce, work[6].reduce) == (
        *(20, ["target", "relative"], "max", ["max", "mean"]),
    )


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("1 5 4,2 0 3", "has 3 and 3"),
        ("1,5,1,0,3,0,2,0,1,0,4,1", "is not of that form"),
        ("1 6 1 0 3 0 2 0 1 0 4 1,2 0 2 0 0 0 6 0 4 0 3 4", "slot 2: the operation code"),
        ("1 5 1 0 3 0 2 0 1 0 4 1,7 0 2 0 0 0 6 0 4 0 3 4", "slot 1: the function code of a combine"),
        ("1 5 1 0 0 0 2 0 1 0 4 1,2 0 2 0 0 0 6 0 4 0 3 4", "slot 7: points have no edges"),
        ("1 5 0 5 3 0 2 0 1 0 4 1,2 0 0 0 0 0 6 0 4 0 3 4", "slot 4: two communicates"),
        ("1 5 1 0 3 0 2 0 1 0 0 1,2 0 2 0 0 0 6 0 4 0 0 4", "no slot holds a pool"),
    ],
)
def test_bad_encodings_name_their_slot(encoding, message):
    assert message in fails("import", encoding, "--layout", "slots")
