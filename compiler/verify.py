"""Checks a bundle's own machine code and ONNX against the float64 reference."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from gcodec.compiler import reference
from gcodec.compiler.bundle import reference as stored
from gcodec.compiler.ops import Array, Round
from gcodec.compiler.samples import trial_samples
from gcodec.compiler.source import Source
from gcodec.runtime.agreement import codec_error, relative_error, stored_codes, table_fault
from gcodec.runtime.errors import InputError
from gcodec.runtime.manifest import PlanInfo, Side, open_sides
from gcodec.runtime.native import NativeEngine, WrongMachine
from gcodec.runtime.onnx_engine import OnnxEngine
from gcodec.runtime.request import Engine, Observer, Request
from gcodec.runtime.sample import Sample
from gcodec.runtime.vectors import Finding, check_side
from gcodec.targets.emulator import Crash, EmulatedEngine

# The reference's kNN is quadratic, and an emulator is about a thousand times slower than this machine.
_MOST_NODES = 2048
_MOST_EMULATED_MULTIPLY_ADDS = 3e8


def verify_bundle(path: Path) -> Iterator[Finding]:
    """A whole bundle is checked end to end too. One side's folder has only its stored vectors to go by."""
    sides = open_sides(path)
    yield from (_check_stored(side) for side in sides if side is sides[0] or not side.is_idle)
    if len(sides) > 1:
        sources = stored.stored_sources(path, sides[0])
        for backend in ("native", "onnx"):
            for source, plan in zip(sources, sides[0].plans, strict=True):
                yield _check_plan(source, sides, plan, backend)


def _machine_code_engine(side: Side, observer: Observer) -> Engine:
    try:
        return NativeEngine(side, observer=observer)
    except WrongMachine:
        return EmulatedEngine(side, observer=observer)


class Replay:
    """Runs a plan, and holds the reference to the neighbours and decoded values that the run found."""

    def __init__(self, source: Source, sides: Sequence[Side], plan: PlanInfo, backend: str) -> None:
        self._source, self._plan, self._backend = source, plan, backend
        self._searches = [search for part in plan.partitions for search in part.searches]
        self._decodings = [decoding for part in plan.partitions for decoding in part.decodings]
        self._code_widths = {node.name: node.type.width for node in source.graph.nodes if isinstance(node.op, Round)}
        self.seen: dict[str, tuple[Array, Array]] = {}
        self.decoded: dict[str, Array] = {}
        with ExitStack() as opened:
            used = sides[: len(plan.partitions)]
            self._engines = [opened.enter_context(closing(self._open(side))) for side in used]
            self.close = opened.pop_all().close

    @property
    def emulated(self) -> bool:
        return any(isinstance(engine, EmulatedEngine) for engine in self._engines)

    def run(self, sample: Sample) -> tuple[Array, dict[str, tuple[Array, Array]]]:
        """The output, and each kNN's features and table."""
        request, self.seen = Request(self._plan), {}
        self._engines[0].start(request, sample)
        while not request.finished:
            self._engines[request.partition % 2].resume(request)
        if self._backend == "onnx":
            values = {name.removeprefix("v/"): value for name, value in request.values.items()}
            self.seen = {search.name: (values[search.features], values[search.name]) for search in self._searches}
            self.decoded = {decoding.name: values[decoding.name] for decoding in self._decodings}
        return request.result(), self.seen

    def check(self, sample: Sample) -> tuple[float, str]:
        """The output's error, or infinity and the fault."""
        output, seen = self.run(sample)
        for search in self._searches:
            if fault := table_fault(*seen[search.name], search.k, search.loop):
                return np.inf, f"{search.name} on {len(sample.x)} nodes: {fault}"
        tables = {name: table for name, (_, table) in seen.items()}
        values = reference.trace(self._source.graph, *sample, tables | self.decoded)
        errors = [codec_error(self.decoded[name], values[original], codec) for name, original, codec in self._decodings]
        return max([relative_error(output, values[self._source.graph.output.name]), *errors]), ""

    def _open(self, side: Side) -> Engine:
        if self._backend == "onnx":
            return OnnxEngine(side, edit=self._expose_replayed, only=self._plan)
        return _machine_code_engine(side, partial(self._observe, side))

    def _observe(self, side: Side, step: str, features: Array | None, table: Array | None) -> None:
        if features is not None and table is not None:
            self.seen[step] = features.copy(), table.copy()
        elif features is not None and step in self._code_widths:
            codes, offset = stored_codes(features, side.target["codes"], self._code_widths[step])
            self.decoded[step] = codes - np.float32(offset)
        elif features is not None:
            self.decoded[step] = features.copy()

    def _expose_replayed(self, content: bytes) -> bytes:
        model = onnx.load_from_string(content)
        watched = {f"v/{name}" for search in self._searches for name in (search.name, search.features)}
        watched |= {f"v/{decoding.name}" for decoding in self._decodings}
        model.graph.output.extend(value for value in model.graph.value_info if value.name in watched)
        return bytes(model.SerializeToString())


def _check_stored(side: Side) -> Finding:
    try:
        try:
            return check_side(side, partial(NativeEngine, side, 0))
        except WrongMachine:
            return check_side(side, partial(EmulatedEngine, side, 2), "on stored vectors, under qemu")
    except WrongMachine as error:
        return Finding(side.title, None, str(error))
    except Crash as error:
        return Finding(side.title, np.inf, str(error))


def _check_plan(source: Source, sides: Sequence[Side], plan: PlanInfo, backend: str) -> Finding:
    mapping = "split" if len(plan.partitions) > 1 else "all on the device"
    mapping = plan.title if sides[0].has_choices else mapping
    subject = f"{'ONNX' if backend == 'onnx' else 'machine code'}, {mapping}"
    try:
        with closing(Replay(source, sides, plan, backend)) as replay:
            nodes = _emulated_nodes(sides, plan) if replay.emulated else _MOST_NODES
            samples = trial_samples(source.graph, nodes, seed=1)
            error, fault = max(map(replay.check, samples))
    except WrongMachine as problem:
        return Finding(subject, None, str(problem))
    except (Crash, InputError) as problem:
        return Finding(subject, np.inf, str(problem))
    basis = f"on 1 to {len(samples[-1].x):,} nodes{', under qemu' * replay.emulated}"
    return Finding(subject, error, fault, basis)


def _emulated_nodes(sides: Sequence[Side], plan: PlanInfo) -> int:
    partitions = [part for side in sides for own in side.plans if own.id == plan.id for part in own.partitions]
    work = sum(sum(part.multiply_adds.values()) for part in partitions) / plan.model.nodes
    return int(np.clip(_MOST_EMULATED_MULTIPLY_ADDS / max(work, 1), 100, _MOST_NODES))
