"""Models as PyG's users write them, with nothing of gcodec's in them. `imported.py` and the tests import each one."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import (
    MLP,
    DynamicEdgeConv,
    EdgeConv,
    GCNConv,
    GINConv,
    GraphConv,
    JumpingKnowledge,
    MessagePassing,
    SAGEConv,
    Sequential,
    global_add_pool,
    global_max_pool,
    global_mean_pool,
    knn_graph,
)


class DgcnnClassifier(nn.Module):
    def __init__(self, classes=40, k=20):
        super().__init__()
        widths, leaky = [3, 64, 64, 128, 256], {"act": "leaky_relu", "act_kwargs": {"negative_slope": 0.2}}
        self.convs = nn.ModuleList(
            DynamicEdgeConv(MLP([2 * a, b], plain_last=False, **leaky), k) for a, b in pairwise(widths)
        )
        self.embed = MLP([512, 1024], plain_last=False, **leaky)
        self.head = MLP([2048, 512, 256, classes], dropout=0.5, **leaky)

    def forward(self, data):
        x, found = data.pos, []
        for conv in self.convs:
            x = conv(x, data.batch)
            found.append(x)
        x = self.embed(torch.cat(found, dim=1))
        x = torch.cat([global_max_pool(x, data.batch), global_mean_pool(x, data.batch)], dim=1)
        return F.log_softmax(self.head(x), dim=1)


class DgcnnSegmenter(nn.Module):
    def __init__(self, parts=50, k=30):
        super().__init__()
        self.first = DynamicEdgeConv(MLP([2 * 6, 64, 64]), k)
        self.second = DynamicEdgeConv(MLP([2 * 64, 64, 64]), k)
        self.third = DynamicEdgeConv(MLP([2 * 64, 64, 64]), k)
        self.scene = MLP([192, 1024], plain_last=False)
        self.head = MLP([1024 + 192, 256, 128, parts], dropout=0.5, norm=None)

    def forward(self, data):
        a = self.first(torch.cat([data.x, data.pos], dim=-1), data.batch)
        b = self.second(a, data.batch)
        local = torch.cat([a, b, self.third(b, data.batch)], dim=1)
        scene = global_max_pool(self.scene(local), data.batch)
        return self.head(torch.cat([scene[data.batch], local], dim=1)).log_softmax(dim=-1)


def block(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.BatchNorm1d(outputs))


class ResidualEdgeNet(nn.Module):
    def __init__(self, classes=40, k=16):
        super().__init__()
        self.k = k
        self.stem = EdgeConv(block(6, 64))
        self.layers = nn.ModuleList(EdgeConv(MLP([128, 64], plain_last=False)) for _ in range(3))
        self.head = MLP([64, 128, classes], act="gelu")

    def forward(self, pos, batch):
        edge_index = knn_graph(pos, self.k, batch)
        x = self.stem(pos, edge_index)
        for layer in self.layers:
            x = x + layer(x, edge_index)
        return self.head(global_max_pool(x, batch)).softmax(dim=-1)


class PointLayer(MessagePassing):
    def __init__(self, inputs, outputs):
        super().__init__(aggr="max")
        self.mlp = nn.Sequential(nn.Linear(inputs + 3, outputs), nn.ReLU(), nn.Linear(outputs, outputs))

    def forward(self, h, pos, edge_index):
        return self.propagate(edge_index, h=h, pos=pos)

    def message(self, h_j, pos_j, pos_i):
        return self.mlp(torch.cat([h_j, pos_j - pos_i], dim=-1))


class LocalPointNet(nn.Module):
    def __init__(self, classes=40):
        super().__init__()
        self.near, self.far = PointLayer(3, 32), PointLayer(32, 32)
        self.classifier = nn.Linear(32, classes)

    def forward(self, pos, batch):
        edge_index = knn_graph(pos, k=16, batch=batch, loop=True)
        h = self.near(pos, pos, edge_index).relu()
        h = self.far(h, pos, edge_index).relu()
        return self.classifier(global_max_pool(h, batch))


class PointNet(nn.Module):
    """Takes `[clouds, 3, points]`, and has no graph at all."""

    def __init__(self, classes=40):
        super().__init__()
        widths = [3, 64, 128, 1024]
        self.convs = nn.ModuleList(nn.Conv1d(a, b, 1) for a, b in pairwise(widths))
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for width in widths[1:])
        self.head = MLP([1024, 512, 256, classes], dropout=0.3)

    def forward(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = F.relu(norm(conv(x)))
        return self.head(torch.max(x, 2, keepdim=True)[0].view(-1, 1024))


class Gin(nn.Module):
    def __init__(self, features=7, hidden=32, classes=2, layers=5):
        super().__init__()
        widths = [features] + [hidden] * layers
        self.convs = nn.ModuleList(GINConv(MLP([a, b, b]), train_eps=True) for a, b in pairwise(widths))
        self.head = MLP([hidden, hidden, classes], norm=None, dropout=0.5)

    def forward(self, x, edge_index, batch):
        for conv in self.convs:
            x = conv(x, edge_index).relu()
        return self.head(global_add_pool(x, batch))


class GraphSage(nn.Module):
    def __init__(self, features=21, hidden=64, classes=6):
        super().__init__()
        self.norm = nn.BatchNorm1d(features)
        self.convs = nn.ModuleList(SAGEConv(a, b) for a, b in pairwise([features, hidden, hidden, hidden]))
        self.lin1, self.lin2 = nn.Linear(hidden, hidden), nn.Linear(hidden, classes)

    def forward(self, data):
        x = self.norm(data.x)
        for conv in self.convs:
            x = F.relu(conv(x, data.edge_index))
        x = F.relu(self.lin1(global_mean_pool(x, data.batch)))
        return F.log_softmax(self.lin2(F.dropout(x, p=0.5, training=self.training)), dim=-1)


class Gcn(nn.Module):
    def __init__(self, features=7, hidden=64, classes=2):
        super().__init__()
        self.conv1, self.conv2 = GCNConv(features, hidden), GCNConv(hidden, hidden)
        self.conv3, self.lin = GCNConv(hidden, hidden), nn.Linear(hidden, classes)

    def forward(self, x, edge_index, batch=None):
        x = self.conv1(x, edge_index).relu()
        x = self.conv2(x, edge_index).relu()
        x = global_mean_pool(self.conv3(x, edge_index), batch)
        return self.lin(F.dropout(x, p=0.5, training=self.training))


def jumping_graph_conv(features=21, hidden=64, classes=6):
    return Sequential(
        "x, edge_index, batch",
        [
            (nn.BatchNorm1d(features), "x -> x"),
            (GraphConv(features, hidden), "x, edge_index -> a"),
            nn.ELU(inplace=True),
            (GraphConv(hidden, hidden, aggr="mean"), "a, edge_index -> b"),
            nn.ELU(inplace=True),
            (lambda a, b: [a, b], "a, b -> both"),
            (JumpingKnowledge("cat"), "both -> x"),
            (global_mean_pool, "x, batch -> x"),
            nn.Dropout(0.2),
            nn.Linear(2 * hidden, classes),
        ],
    )
