"""Torch modules for the tests of importing."""

from dataclasses import replace

import torch
from torch import nn

from gcodec.compiler.arch import Communicate


class Module(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x, edge_index, batch):
        return self.function(self, x, edge_index, batch)


@torch.no_grad()
def seeded(model):
    """With norms, biases and slopes off their defaults, as training leaves them. Some scales are negative."""
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if name.endswith("running_var") else tensor.uniform_(-0.5, 1)
    return model


def cut_in_half(source):
    operations = list(source.architecture.ops)
    operations.insert(len(operations) // 2, Communicate(op="communicate"))
    return replace(source, architecture=source.architecture.model_copy(update={"ops": operations}))
