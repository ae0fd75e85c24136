"""What a user asks of a search, and the folder in which a search keeps what it needs to resume."""

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from gcodec.compiler.zoo import MOST_MAPPINGS, MOST_MODELS
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.files import write_whole
from gcodec.search.cosearch.strategies import Strategy
from gcodec.targets.schema import Strict

STATE, FINALISTS, MEASUREMENTS = "search", "finalists", "measurements.json"
_REQUEST = "request.json"
_MOST_TRIALS = 100_000

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Request(Strict):
    """In seconds, joules and bits a second. `nodes` is the size of graph to cost, by default the data's mean."""

    bandwidths: list[_Positive] = Field(min_length=1, max_length=MOST_MAPPINGS)
    round_trip: float = Field(ge=0, allow_inf_nan=False)
    max_latency: _Positive | None = None
    max_energy: _Positive | None = None
    strategy: Strategy = "random"
    trials: int = Field(default=1000, ge=1, le=_MOST_TRIALS)
    scale_down: int = Field(default=200, ge=0, le=_MOST_TRIALS)
    cost_weight: float = Field(default=0.02, ge=0, le=100)
    finalists: int = Field(default=6, ge=1, le=MOST_MODELS // 2)
    seed: int = Field(default=0, ge=0, le=2**32 - 1)
    supernet_epochs: int | None = Field(default=None, ge=1, le=100_000)
    nodes: int | None = Field(default=None, ge=1)


def check_state(state: Path, identity: dict[str, Any], restart: bool) -> None:
    """`identity` names everything that the result depends on."""
    path = state / _REQUEST
    if not path.exists():
        if state.exists() and (not state.is_dir() or any(not x.name.startswith(".") for x in state.iterdir())):
            raise GcodecError(f"{state} is in the way, and gcodec did not write it; move it, or change -o")
        return
    if restart:
        return
    try:
        saved = dict(json.loads(path.read_bytes()))
    except ValueError, TypeError:
        raise GcodecError(f"{path} is damaged; pass --restart") from None
    for key, value in json.loads(json.dumps(identity)).items():
        if saved.get(key) != value:
            raise GcodecError(
                f"{state.parent} holds a search whose {key.replace('_', ' ')} differs; repeat that search's command "
                "to resume it, give another -o, or pass --restart"
            )


def begin_state(state: Path, identity: dict[str, Any], restart: bool) -> None:
    check_state(state, identity, restart)
    if restart and (state / _REQUEST).exists():
        shutil.rmtree(state / FINALISTS, ignore_errors=True)
        (state / MEASUREMENTS).unlink(missing_ok=True)
    write_whole(state / _REQUEST, json.dumps(identity, indent=1).encode() + b"\n")


def forget_state(state: Path) -> None:
    for name in (MEASUREMENTS, _REQUEST):
        (state / name).unlink(missing_ok=True)
    with suppress(OSError):
        state.rmdir()
        state.parent.rmdir()
