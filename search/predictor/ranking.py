"""Ranks architectures and mappings with the best that the user has: a predictor, a table, or specifications."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

from gcodec.compiler.arch import Architecture, Codec
from gcodec.compiler.costs.mapping import Mapped, Objective, best_mappings, score
from gcodec.compiler.costs.system import PREDICTOR, CostsFolder, Expectation, System
from gcodec.runtime.cost import Conditions
from gcodec.runtime.errors import GcodecError
from gcodec.search.predictor.features import architecture_graph

if TYPE_CHECKING:
    from gcodec.search.predictor.stored import Predictor

# A predictor's figures do not add up along a path, so it chooses among the table's best.
_SHORTLIST = 8


@dataclass(frozen=True)
class Ranker:
    system: System
    predictor: Predictor | None = None

    def expect(self, architecture: Architecture, conditions: Conditions) -> Expectation:
        return self.expect_all([architecture], conditions)[0]

    def expect_all(self, architectures: Sequence[Architecture], conditions: Conditions) -> list[Expectation]:
        """Throughput always comes from the table, as does all else for a kind of input that was not trained on."""
        itemised = [self.system.items(architecture) for architecture in architectures]
        totals = [self.system.total(items, conditions) for _, items in itemised]
        if not self.predictor or not all(map(self._is_known, architectures)) or conditions.bits_per_second <= 0:
            return totals
        graphs = [architecture_graph(self.system, *each, conditions) for each in itemised]
        networks = self.predictor.networks
        found = {name: network.predict(graphs, name).tolist() for name, network in networks.items()}
        for position, total in enumerate(totals):
            seconds, joules = found["seconds"][position], total.joules
            if "joules" in found:
                joules, total = found["joules"][position], total._replace(energy_basis="predicted")
            elif joules:
                joules *= seconds / total.seconds
            totals[position] = total._replace(seconds=seconds, joules=joules, source="by the trained predictor")
        return totals

    def best(
        self,
        architecture: Architecture,
        conditions: Conditions,
        objective: Objective = "latency",
        keep_input_local: bool = False,
        codec: Codec = "exact",
    ) -> Mapped:
        count = _SHORTLIST if self._is_known(architecture) and objective != "throughput" else 1
        mappings = best_mappings(architecture, self.system, conditions, objective, keep_input_local, codec, count)
        choices = map(Mapped, mappings, self.expect_all(mappings, conditions), strict=True)
        return min(choices, key=lambda choice: score(choice.expected, objective))

    def _is_known(self, architecture: Architecture) -> bool:
        return bool(self.predictor and architecture.input.kind in self.predictor.inputs)


def open_ranker(folder: CostsFolder, nodes: int | None = None) -> Ranker:
    """It loads torch only if the folder has a predictor."""
    system, path = folder.system(nodes), folder.path / PREDICTOR
    if not path.exists():
        return Ranker(system)
    if not find_spec("torch_geometric"):
        raise GcodecError(f"{path} needs torch and PyG; run pip install '.[search]' in gcodec's folder, or remove it")
    from gcodec.search.predictor.stored import Predictor

    return Ranker(system, Predictor.load(folder, system))
