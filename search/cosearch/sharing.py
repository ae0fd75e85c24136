"""Says which shared weights each layer of an architecture takes in the supernet.

A layer is known by its role and its ordinal among the layers. Its input is a row of segments, each known by what it
holds (the input, features, or a skip's) and by what was done to it since the last layer. One block of weights serves
each pair of a layer and a segment, and a narrower layer or segment takes the block's first rows or columns.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gcodec.compiler import arch


class Segment(NamedTuple):
    source: str
    width: int
    route: tuple[str, ...] = ()

    def then(self, step: str) -> Segment:
        """Only the last step is told apart, and whether there were others, or most blocks would seldom be trained."""
        return self._replace(route=("later", step) if self.route else (step,))


class SharedLayer(NamedTuple):
    prefix: str  # of its tensors in a weights file
    key: str
    dim: int
    blocks: list[tuple[str, int]]  # each segment's block, and its width


def shared_layers(architecture: arch.Architecture) -> list[SharedLayer]:
    """Of an architecture with no cuts, as a space builds it."""
    ops, layers = architecture.ops, list[SharedLayer]()
    x = [Segment("input", architecture.input.features)]
    named, depth, is_pooled = {"input": x}, 0, False

    def add(prefix: str, role: str, dim: int, inputs: Sequence[tuple[Segment, str]]) -> list[Segment]:
        key = role if role in ("last", "classes") else f"{role}{depth}"
        blocks = [("/".join(filter(None, (key, x.source, *x.route, end))), x.width) for x, end in inputs]
        layers.append(SharedLayer(prefix, key, dim, blocks))
        return [Segment(key if role in ("last", "head") else "features", dim)]

    for index, (name, op) in enumerate(zip(architecture.ids, ops, strict=True)):
        match op:
            case arch.Aggregate(mlp=[layer]):
                inputs = [(segment, part) for part in op.message for segment in _part(x, part)]
                x, depth = add(f"{name}.mlp.0", "edge", layer.dim, inputs), depth + 1
            case arch.Aggregate():
                steps = [(segment, part) for part in op.message for segment in _part(x, part)]
                x = [segment if part == "target" else segment.then(f"{part}-{op.reduce}") for segment, part in steps]
            case arch.Combine():
                role = "head" if is_pooled else "last" if ops[index + 1].op == "pool" else "node"
                role = "classes" if index == len(ops) - 1 else role
                x, depth = add(name, role, op.dim, [(segment, "") for segment in x]), depth + 1
            case arch.Pool():
                x, depth, is_pooled = [segment.then(how) for how in op.reduce for segment in x], 0, True
            case arch.Connect(mode="concat"):
                skips = enumerate(reversed(op.sources))
                x = [Segment(f"skip{back}", named[source][0].width) for back, source in skips][::-1] + x
        named[name] = x
    return layers


def _part(x: list[Segment], part: arch.Part) -> list[Segment]:
    return [Segment("distance", 1)] if part == "distance" else x
