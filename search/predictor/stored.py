"""A trained predictor, and its file: safetensors, with the system and the table that it was trained on."""

import json
from dataclasses import dataclass

import safetensors
import safetensors.torch

from gcodec.compiler.costs.system import PREDICTOR, CostsFolder, System
from gcodec.compiler.costs.table import Made, check_fits
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import write_whole
from gcodec.search.predictor.features import QUANTITIES
from gcodec.search.predictor.network import RESIDUAL, Network
from gcodec.targets.schema import validate


class _About(Made):
    table: str
    inputs: list[str]


@dataclass(frozen=True)
class Predictor:
    """A network for seconds and, if they were measured, one for joules. It knows only these kinds of input."""

    networks: dict[str, Network]
    inputs: list[str]

    def save(self, folder: CostsFolder, system: System) -> None:
        assert system.table
        about = _About(**folder.made.model_dump(), table=system.table.digest, inputs=self.inputs)
        tensors = {
            f"{quantity}.{name}": tensor.contiguous()
            for quantity, network in self.networks.items()
            for name, tensor in network.state_dict().items()
        }
        write_whole(folder.path / PREDICTOR, safetensors.torch.save(tensors, {"gcodec": about.model_dump_json()}))

    @classmethod
    def load(cls, folder: CostsFolder, system: System) -> Predictor:
        path, renewal = folder.path / PREDICTOR, folder.command("predictor train")
        if not path.exists():
            raise GcodecError(f"there is no {path}; make it with {renewal}")
        try:
            with safetensors.safe_open(path, "pt") as file:
                about = validate(_About, json.loads(file.metadata()["gcodec"]))
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            check_fits(about, folder.made)
            if not system.table or about.table != system.table.digest:
                raise GcodecError("it was trained on another table")
            networks: dict[str, Network] = {}
            for quantity in QUANTITIES:
                own = {name.partition(".")[2]: x for name, x in tensors.items() if name.startswith(f"{quantity}.")}
                if own or not networks:
                    networks[quantity] = Network(RESIDUAL, len(own["mean"]), len(own["head.0.bias"])).eval()
                    networks[quantity].load_state_dict(own)
        except safetensors.SafetensorError, KeyError, TypeError, ValueError, RuntimeError:
            raise GcodecError(f"{path}: it is not a whole predictor; renew it with {renewal}") from None
        except GcodecError as error:
            raise GcodecError(f"{path}: {error}; renew it with {renewal}") from None
        return cls(networks, about.inputs)
