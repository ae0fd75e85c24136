"""The options that name a device, an edge, the link between them, and how the machines are reached."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gcodec.runtime.errors import GcodecError
from gcodec.runtime.units import parse_bandwidth, parse_duration

if TYPE_CHECKING:
    from gcodec.compiler.arch import Architecture
    from gcodec.compiler.costs.system import System
    from gcodec.runtime.cost import Conditions

TARGET_HELP = "a name from `gcodec targets`, or a TOML file"
TargetName = Annotated[str, Option(metavar="TARGET", help=TARGET_HELP)]
Costs = Annotated[
    Path | None, Option(metavar="DIR", help="the system's table and predictor (default: costs/DEVICE+EDGE)")
]
Bandwidth = Annotated[str | None, Option(metavar="RATE", help="such as 10Mbps (default: as profiled, or 40Mbps)")]
RoundTrip = Annotated[str | None, Option("--rtt", metavar="TIME", help="such as 5ms (default: as profiled, or 2ms)")]
Nodes = Annotated[int | None, Option(min=1, help="a typical input's size, to cost (default: the architecture's bound)")]
Host = Annotated[str | None, Option(metavar="USER@HOST", help="reach it over ssh (default: it is this machine)")]
Address = Annotated[
    str | None, Option(metavar="HOST:PORT", help="the edge as the device reaches it (default: its ssh host, any port)")
]
Threads = Annotated[int | None, Option(min=1, max=256, help="on each side (default: one for each of its CPUs)")]
RemotePython = Annotated[str, Option(help="each machine's Python")]
SshConfig = Annotated[Path | None, Option(metavar="FILE", help="in place of ~/.ssh/config")]

_ASSUMED_BITS_PER_SECOND, _ASSUMED_ROUND_TRIP = 40e6, 2e-3


def link_conditions(system: System, bandwidth: str | None, rtt: str | None) -> tuple[Conditions, str]:
    """The link as it is given, or else profiled, or else assumed; and words that say which."""
    from gcodec.runtime.cost import Conditions

    link = system.link
    if bandwidth is not None:
        rate, rate_basis = parse_bandwidth(bandwidth), ""
    elif link and not link.is_loopback:
        rate, rate_basis = link.bits_per_second, " (measured)"
    else:
        rate, rate_basis = _ASSUMED_BITS_PER_SECOND, " (assumed)"
    if rtt is not None:
        delay, delay_basis = parse_duration(rtt), ""
    else:
        delay = link.round_trip if link else _ASSUMED_ROUND_TRIP
        delay_basis = " (measured)" if link and not link.is_loopback else " (assumed)"
    words = f"{rounded(rate / 1e6, 4)} Mbps{rate_basis} and {round_trip_words(delay)}{delay_basis}"
    return Conditions(rate, delay), words


def round_trip_words(seconds: float) -> str:
    return f"a round trip of {rounded(seconds * 1e3)} ms"


def size_words(architecture: Architecture, nodes: int | None) -> str:
    """The input that is costed. A bound may be far above what is typical, so the user must see which it is."""
    bound = architecture.input.nodes
    if nodes and nodes > bound:
        raise GcodecError(f"--nodes {nodes:,} is past the architecture's bound of {bound:,}, its input.nodes")
    return f"{nodes:,} nodes" if nodes else f"{bound:,} nodes (the bound)"


def rounded(value: float, digits: int = 3) -> str:
    """With no exponent, however large."""
    return f"{value:,.0f}" if value >= 10 ** (digits - 1) else f"{value:.{digits}g}"
