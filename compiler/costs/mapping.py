"""Places an architecture's cuts exactly.

A state is a place where a segment can start, with its side and the values still to be read there. Each whole, fused
segment is an edge between two states, so a mapping is a path from the input to the result.
"""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from operator import add, le
from typing import Literal, NamedTuple, get_args

import networkx as nx

from gcodec.compiler import arch, limits, ops
from gcodec.compiler.costs.chain import members
from gcodec.compiler.costs.cuts import Cut, with_cuts, without_cuts
from gcodec.compiler.costs.segments import Effort, Segment
from gcodec.compiler.costs.system import Cost, Expectation, System
from gcodec.runtime.cost import Conditions, Load
from gcodec.runtime.errors import GcodecError

Objective = Literal["latency", "throughput", "energy"]
OBJECTIVES: tuple[Objective, ...] = get_args(Objective)
_FREE = Cost(0.0, 0.0, Load(0.0, 0.0, 0.0, 0.0))
_RESOURCES = *Load._fields, "window"
_MOST_REJECTED = 8


class Mapped(NamedTuple):
    architecture: arch.Architecture
    expected: Expectation


class _State(NamedTuple):
    position: int
    side: int
    live: int
    repeats: int | None = None  # the kNN that the segment runs again, in place of receiving its table


_START = _State(-1, 0, 0)


def score(expected: Expectation, objective: Objective) -> float:
    """Lower is better."""
    return {"latency": expected.seconds, "throughput": 1 / expected.throughput, "energy": expected.joules or 0}[
        objective
    ]


def best_mapping(
    architecture: arch.Architecture,
    system: System,
    conditions: Conditions,
    objective: Objective = "latency",
    keep_input_local: bool = False,
    codec: arch.Codec = "exact",
) -> Mapped:
    """Whatever cuts it had are replaced. A lossy `codec` is used for what goes to the edge."""
    (best,) = best_mappings(architecture, system, conditions, objective, keep_input_local, codec, 1)
    return Mapped(best, system.expect(best, conditions))


def best_mappings(
    architecture: arch.Architecture,
    system: System,
    conditions: Conditions,
    objective: Objective,
    keep_input_local: bool,
    codec: arch.Codec,
    count: int,
) -> list[arch.Architecture]:
    """Up to `count` of them, the best first."""
    if objective == "energy" and not system.power:
        raise GcodecError(f"the target {system.device.name} has no [power], so its energy is unknown; add that table")
    uncut = without_cuts(architecture)[0]
    choices = _Choices(uncut, system, conditions, keep_input_local, codec)
    paths = choices.by_throughput() if objective == "throughput" else choices.by_sum(objective == "energy")
    # A model at the limit has no room for cuts, and there are too many paths to go through them all.
    mapped = map(choices.architecture, islice(paths, count + _MOST_REJECTED))
    return list(islice((x for x in mapped if len(x.ops) <= limits.OPERATIONS), count)) or [uncut]


class _Choices:
    def __init__(
        self, uncut: arch.Architecture, system: System, conditions: Conditions, keep_local: bool, codec: arch.Codec
    ) -> None:
        self._system, self._conditions, self._codec = system, conditions, codec
        self._costs = system.costs(uncut)
        self._chain = chain = self._costs.chain
        self._private = chain.raw(system.weights) if keep_local else 0
        self._graph: nx.DiGraph[_State] = nx.DiGraph()
        self._end = _State(chain.length, 0, 1 << chain.result)
        self._found = [self._end]
        # The last segment is the device's. If it is empty, it starts at `_end`.
        self._result = _State(chain.length, 1, self._end.live)
        self._add(self._end, self._result, _FREE, 0)
        self._extend(self._result)
        for state in self._found:
            self._extend(state)

    def by_sum(self, is_energy: bool) -> Iterator[list[_State]]:
        return nx.shortest_simple_paths(self._graph, _START, self._result, "joules" if is_energy else "seconds")

    def by_throughput(self) -> Iterator[list[_State]]:
        """The busiest resource is known only at the end, so each state keeps every load that none other beats."""
        quickest = next(self.by_sum(False))
        loads = [self._graph.edges[edge]["load"] for edge in pairwise(quickest)]
        bound = max(map(sum, zip(*loads, strict=True))) * (1 + 1e-9)
        # The least that each resource must still take on, which rules most loads out early.
        back = self._graph.reverse(copy=False)
        ahead = [nx.single_source_dijkstra_path_length(back, self._result, weight=name) for name in _RESOURCES]
        labels = {_START: [(_FREE.periods, [_START])]}
        for state in nx.topological_sort(self._graph):
            front: list[tuple[tuple[float, ...], list[_State]]] = labels.setdefault(state, [])
            room = [bound - remaining[state] for remaining in ahead]
            offers = [
                (load, path)
                for earlier, edge in self._graph.pred[state].items()
                for before, path in labels[earlier]
                if all(map(le, load := tuple(map(add, before, edge["load"], strict=True)), room, strict=True))
            ]
            for load, path in sorted(offers, key=lambda offer: sum(offer[0])):
                if not any(all(map(le, other, load, strict=True)) for other, _ in front):
                    front.append((load, [*path, state]))
        return (path for _, path in sorted(labels[self._result], key=lambda label: (max(label[0]), sum(label[0]))))

    def architecture(self, path: Sequence[_State]) -> arch.Architecture:
        states = [state for state in path[1:] if state.position < self._chain.length]
        cuts = [Cut(x.position, self._codec if x.side else "exact", x.repeats) for x in states]
        needed = 0
        for edge in pairwise(path):
            needed |= self._graph.edges[edge]["made"]
        moved = []
        for table, position in {cut.repeats: cut.position for cut in reversed(cuts)}.items():
            if table is not None and not needed >> table & 1:
                # An operation that nothing reads still needs a graph before it.
                links = self._chain.links
                moved += [table] * all(not links[x].reads >> table & 1 for x in links if x < position)
        return with_cuts(self._chain.architecture, cuts, moved)

    def _extend(self, end: _State) -> None:
        """Adds every segment that ends where `end` starts."""
        side, segment = 1 - end.side, Segment(self._costs, 1 - end.side, end.live)
        for start, segment in self._costs.ending_at(end.position, side, end.live):
            self._offer(_State(start, side, segment.live), end, segment, segment.made)
            for table in members(0 if start in self._chain.pooled_at else segment.needs):
                if isinstance(self._chain.links[table].node.op, ops.Knn) and table + 1 < start:
                    again = segment.copy()
                    again.prepend(table)
                    self._offer(_State(start, side, again.live, table), end, again, segment.made)
        if not side:
            cost = self._system.cost(
                [self._costs.ends.plus(segment.total).plus(segment.preparing()), Effort()], (), self._conditions
            )
            self._add(_START, end, cost, segment.made)

    def _offer(self, start: _State, end: _State, segment: Segment, made: int) -> None:
        own = segment.total.plus(segment.preparing())
        if not segment.side:
            self._add(start, end, self._system.cost([own, Effort()], (), self._conditions), made)
        elif not segment.needs & self._private:
            out = self._costs.crossing(0, segment.needs, self._codec)
            back = self._costs.crossing(1, segment.made & segment.kept, "exact")
            if max(out.transfer.size, back.transfer.size) <= limits.PAYLOAD_BYTES:
                efforts = out.device.plus(back.device), own.plus(out.edge).plus(back.edge)
                cost = self._system.cost(efforts, (out.transfer, back.transfer), self._conditions)
                self._add(start, end, cost, made)

    def _add(self, start: _State, end: _State, cost: Cost, made: int) -> None:
        if start not in self._graph and start not in (_START, self._end):
            self._found.append(start)
        load = cost.periods
        each = dict(zip(_RESOURCES, load, strict=True))
        self._graph.add_edge(start, end, seconds=cost.seconds, joules=cost.joules, load=load, made=made, **each)
