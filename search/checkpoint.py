"""A run's state after an epoch, as one safetensors file, which holds no code."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import write_whole
from gcodec.search.telling import Spent
from gcodec.search.trainer import Score, Trainer

_FORMAT = 1


@dataclass
class Progress:
    """`identity` names everything that the run's result depends on. `best` is the state after `best_epoch` epochs."""

    identity: dict[str, object]
    epochs: int = 0
    best_epoch: int = 0
    best_score: Score | None = None
    best: dict[str, Tensor] = field(default_factory=dict)
    spent: Spent = field(default_factory=Spent)


def save_checkpoint(path: Path, trainer: Trainer, progress: Progress) -> None:
    groups = {"current": trainer.state_dict(), "best": progress.best, **trainer.optimizer.state_dict()["state"]}
    tensors = {f"{group}/{name}": value.cpu() for group, values in groups.items() for name, value in values.items()}
    counters = {key: value for key, value in vars(progress).items() if key != "best"}
    write_whole(path, save(tensors, {"gcodec": json.dumps({"format": _FORMAT, **counters})}))


def load_checkpoint(path: Path, trainer: Trainer, identity: dict[str, object]) -> Progress:
    groups: dict[str, dict[str, Tensor]] = {"best": {}}
    try:
        with safe_open(path, framework="pt") as file:
            saved = json.loads((file.metadata() or {})["gcodec"])
            if saved["format"] > _FORMAT:
                raise GcodecError(f"{path} is from a newer gcodec; upgrade, or pass --restart")
            for key, value in identity.items():
                if saved["identity"].get(key) != value:
                    raise GcodecError(
                        f"{path} is from a run whose {key} differs; repeat that run's command to resume it, "
                        "give another -o, or pass --restart"
                    )
            for key in file.keys():  # noqa: SIM118 (not a dictionary)
                group, _, name = key.partition("/")
                groups.setdefault(group, {})[name] = file.get_tensor(key)
        trainer.load_state_dict(groups.pop("current"))
        best = groups.pop("best")
        state = {int(index): values for index, values in groups.items()}
        trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": state})
        score = saved["best_score"] and Score(*saved["best_score"])
        return Progress(identity, saved["epochs"], saved["best_epoch"], score, best, Spent(*saved.get("spent", ())))
    except SafetensorError, KeyError, ValueError, RuntimeError:
        raise GcodecError(f"{path} is damaged, or is not a checkpoint of gcodec's; pass --restart") from None
