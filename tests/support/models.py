"""Small hand-written models, and seeded random ones that range over the whole format."""

import itertools
from dataclasses import replace

import numpy as np

from gcodec.compiler.arch import parse_architecture
from gcodec.compiler.frontend import weight_shapes
from gcodec.compiler.source import Source
from gcodec.compiler.weights import random_weights

REDUCTIONS = ["max", "min", "mean", "sum"]
PARTS = ["source", "target", "relative", "distance"]
WIDTHS = [1, 2, 3, 5, 8, 13, 16, 17, 24, 33, 48, 70, 100]
ACTIVATIONS = [
    *({"act": act} for act in ("relu6", "elu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")),
    *({"act": "leaky_relu", "slope": slope} for slope in (0.01, -0.5, 3)),
]
ROW_METHODS = ["softmax", "log_softmax", "l2", "layer"]


def points(nodes, features=3, **keys):
    return {"kind": "points", "nodes": nodes, "features": features, **keys}


def graph(nodes, edges, features, **keys):
    return {"kind": "graph", "nodes": nodes, "edges": edges, "features": features, **keys}


def knn(k, **keys):
    return {"op": "sample", "method": "knn", "k": k, **keys}


def aggregate(message, reduce, *mlp, **keys):
    return {"op": "aggregate", "message": message.split(), "reduce": reduce, "mlp": list(mlp), **keys}


def combine(dim, **keys):
    return {"op": "combine", "dim": dim, **keys}


def pool(*reductions, **keys):
    return {"op": "pool", "reduce": list(reductions), **keys}


def connect(mode, *sources, **keys):
    return {"op": "connect", "mode": mode, "from": list(sources), **keys}


COMMUNICATE = {"op": "communicate"}


def with_codecs(source, *codecs):
    """The same model with these codecs, in turn, at its cuts."""
    turns = itertools.cycle(codecs)
    ops = [
        op.model_copy(update={"codec": next(turns)}) if op.op == "communicate" else op for op in source.architecture.ops
    ]
    return replace(source, architecture=source.architecture.model_copy(update={"ops": ops}))


def make_source(spec, *ops, seed=0, **keys):
    architecture = parse_architecture({"input": spec, "ops": list(ops), **keys})
    return Source(architecture, random_weights(weight_shapes(architecture), seed), trained=True)


def random_source(seed, extended=False):
    """A valid model with up to ten operations. Only an `extended` one has those that imported models add."""
    random = np.random.default_rng(seed)

    def pick(choices):
        return choices[random.integers(len(choices))]

    def activation():
        return pick([{"act": "none"}, {"act": "relu"}, {"act": "leaky_relu"}, *ACTIVATIONS * extended])

    def layer():
        return {"dim": pick(WIDTHS), "norm": pick(["none", "batch"]), **activation()}

    nodes, width = pick([7, 40, 130, 300]), pick([1, 3, 3, 4, 6, 11, 20, 37])
    normalize = pick(["none", "unit_sphere", "unit_cube"])
    has_graph = random.random() < 0.4
    spec = graph(nodes, nodes * pick([1, 6]), width) if has_graph else points(nodes, width)
    ops, pooled, earlier = [], False, {"input": (width, False)}
    while len(ops) < 3 + seed % 8:
        kinds = ["sample", "aggregate", "aggregate", "combine", "combine", "pool", "connect", "communicate"]
        kind = pick(kinds + ["propagate", "scale", "activate", "normalize", "resume"] * extended)
        if pooled and kind in ("sample", "aggregate", "propagate", "pool"):
            kind = pick(["combine", "connect"])
        if kind == "sample" or (kind in ("aggregate", "propagate") and not has_graph):
            k, has_graph = pick([1, 2, 5, 12, 20, 45]), True
            sampled = {"op": "sample", "method": "random", "k": k, "seed": int(random.integers(2**33))}
            op = pick([knn(k), knn(k), knn(k, loop=False), sampled])
            if extended and op is not sampled:
                op["from"] = pick([name for name, (_, is_pooled) in earlier.items() if not is_pooled])
        elif kind == "propagate":
            op = {"op": kind, "loop": pick([True, True, False])}
        elif kind in ("scale", "activate"):
            op = {"op": kind, **(activation() if kind == "scale" else pick(ACTIVATIONS))}
        elif kind == "normalize":
            op = {"op": kind, "method": pick(ROW_METHODS)}
        elif kind == "resume":
            op = connect("resume", pick(list(earlier)))
            width, pooled = earlier[op["from"][0]]
        elif kind == "aggregate":
            parts = [str(part) for part in random.permutation(PARTS)[: pick([1, 1, 2, 2, 3, 4])]]
            op = aggregate(" ".join(parts), pick(REDUCTIONS), *(layer() for _ in range(pick([0, 0, 1, 1, 2, 3]))))
            width = op["mlp"][-1]["dim"] if op["mlp"] else sum(1 if part == "distance" else width for part in parts)
        elif kind == "combine":
            op = {"op": "combine", **layer()}
            width = op["dim"] = pick([op["dim"], op["dim"], min(width, 100)])
        elif kind == "pool":
            op = pool(*(pick(REDUCTIONS) for _ in range(pick([1, 2, 3]))))
            width, pooled = width * len(op["reduce"]), True
        elif kind == "connect":
            addable = [name for name, (other, _) in earlier.items() if other == width]
            mode = pick(["concat", "add"])
            op = connect(mode, *(pick(addable if mode == "add" else list(earlier)) for _ in range(pick([1, 2]))))
            width += sum(earlier[name][0] for name in op["from"]) * (mode == "concat")
            pooled = pooled and all(earlier[name][1] for name in op["from"])
        elif [op["op"] for op in ops if op.get("mode") != "resume"][-1:] == ["communicate"]:
            continue
        else:
            op = COMMUNICATE
        ops.append({**op, "id": f"op{len(ops)}"})
        earlier[ops[-1]["id"]] = (width, pooled)
        if width > 400:
            ops.append(combine(width := pick(WIDTHS), id=f"op{len(ops)}"))
            earlier[ops[-1]["id"]] = (width, pooled)
    return make_source({**spec, "normalize": normalize}, *ops, seed=seed)
