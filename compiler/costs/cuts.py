"""Takes the cuts out of an architecture, and puts others in. Its weights fit either way."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from gcodec.compiler import arch


class Cut(NamedTuple):
    """A `communicate` before the operation at `position`. After it, the kNN at `repeats` may be run again."""

    position: int
    codec: arch.Codec = "exact"
    repeats: int | None = None


def without_cuts(architecture: arch.Architecture) -> tuple[arch.Architecture, list[Cut]]:
    """No `from` is left naming a cut or a sample, so that those can come and go."""
    ops: list[arch.Operation] = []
    aliases: dict[str, str] = {}
    cuts, current = [], "input"
    for name, operation in zip(architecture.ids, architecture.ops, strict=True):
        if operation.op == "connect" and aliases.keys() & set(operation.sources):
            operation = operation.model_copy(update={"sources": [aliases.get(x, x) for x in operation.sources]})
        elif isinstance(operation, arch.KnnSample) and operation.source in aliases:
            operation = operation.model_copy(update={"source": aliases[operation.source]})
        if operation.op in ("communicate", "sample"):
            aliases[name] = current
        else:
            current = name
        if operation.op == "communicate":
            cuts.append(Cut(len(ops), operation.codec))
        else:
            ops.append(operation)
    return architecture.model_copy(update={"ops": ops or [arch.Connect(op="connect")]}), cuts


def with_cuts(uncut: arch.Architecture, cuts: Sequence[Cut], moved: Sequence[int] = ()) -> arch.Architecture:
    """`moved` are the positions of the kNNs that only their repeats stand for."""
    ids, ops, at = uncut.ids, list[arch.Operation](), {cut.position: cut for cut in cuts}
    for position, operation in enumerate([*uncut.ops, None]):
        if cut := at.get(position):
            ops.append(arch.Communicate(op="communicate", codec=cut.codec))
            if cut.repeats is not None:
                knn = uncut.ops[cut.repeats]
                assert isinstance(knn, arch.KnnSample)
                earlier = (ids[x] for x in reversed(range(cut.repeats)) if uncut.ops[x].op != "sample")
                ops.append(knn.model_copy(update={"id": None, "source": knn.source or next(earlier, "input")}))
        if operation and position not in moved:
            ops.append(operation)
    result = uncut.model_copy(update={"ops": ops})
    taken = set(result.ids)
    if len(taken) == len(ops):
        return result
    # A user's own id is one that a new operation would get by default.
    fresh = (name for name in map("placed{}".format, count()) if name not in taken)
    ops = [x.model_copy(update={"id": next(fresh)}) if x.op in ("sample", "communicate") else x for x in ops]
    return uncut.model_copy(update={"ops": ops})


def single_cuts(architecture: arch.Architecture) -> list[arch.Architecture]:
    """All on the device, all on the edge, and then a cut before each later operation that does work."""
    uncut = without_cuts(architecture)[0]
    working = [i for i, x in enumerate(uncut.ops) if x.op != "connect" or x.mode in ("concat", "add")]
    return [uncut, *(with_cuts(uncut, [Cut(position)]) for position in working)]


def lossy_codecs(architecture: arch.Architecture) -> list[str]:
    return sorted({x.codec for x in architecture.ops if x.op == "communicate"} - {"exact"})


def describe_cuts(architecture: arch.Architecture) -> str:
    ids, ops = architecture.ids, architecture.ops
    places = []
    for position, operation in enumerate(ops):
        if operation.op == "communicate":
            following = ops[position + 1 : position + 2]
            is_repeat = any(isinstance(x, arch.KnnSample) and x.source for x in following)
            place = f"after {ids[position - 1]}" if position else "at the start"
            places.append(place + f" in {operation.codec}" * (operation.codec != "exact") + " with its kNN" * is_repeat)
    if places == ["at the start"]:
        return "all on the edge"
    return f"cut {', '.join(places)}" if places else "all on the device"
